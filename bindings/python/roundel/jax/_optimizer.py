"""Wraps an Optax transformation so that it reduces across ranks."""

from typing import Any

from roundel import _native
from roundel._compression import Compressor, NoneCompressor
from roundel._policy import ReductionPolicy
from roundel._process_sets import ProcessSet, global_process_set
from roundel.jax._collectives import allreduce


def DistributedOptimizer(  # noqa: N802 - Horovod's name.
    optimizer: Any,
    *,
    compression: type[Compressor] = NoneCompressor,
    op: int = _native.Average,
    gradient_predivide_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns an Optax transformation that reduces gradients, then passes them to `optimizer`.

    It has the same state as `optimizer`, so a checkpoint also loads without Roundel.
    """
    import optax  # Imported late, because nothing else needs Optax.

    if not all(callable(getattr(optimizer, method, None)) for method in ("init", "update")):
        raise TypeError(f"expected an Optax GradientTransformation, not {optimizer!r}")
    if op == _native.Adasum:
        raise ValueError("an Optax optimizer takes op Average or Sum, not Adasum")
    policy = ReductionPolicy.from_arguments(locals())
    inner = optax.with_extra_args_support(optimizer)

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> Any:
        if policy.communicates():
            updates = policy.allreduce(allreduce, updates)
        return inner.update(updates, state, params, **extra_args)

    return optax.GradientTransformationExtraArgs(inner.init, update)
