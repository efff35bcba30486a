"""Wraps an Optax transformation so that it reduces across ranks."""

from typing import Any

import jax

from roundel import _native
from roundel._compression import Compressor, NoneCompressor
from roundel._guards import GuardInputs, StepSettings, new_guard_number
from roundel._policy import ReductionPolicy
from roundel._process_sets import ProcessSet, global_process_set
from roundel.jax._collectives import allreduce
from roundel.jax._guard import check_step
from roundel.jax._trees import is_key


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
    guard_number = new_guard_number()

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> Any:
        if policy.communicates():
            own, updates = updates, policy.allreduce(allreduce, updates)
            inputs = _guard_inputs(params, own, updates)
            check_step(guard_number, inputs, _settings_in(state), process_set)
        return inner.update(updates, state, params, **extra_args)

    return optax.GradientTransformationExtraArgs(inner.init, update)


def _guard_inputs(params: Any, own: Any, results: Any) -> GuardInputs:
    inputs = GuardInputs()
    for name, leaf in _named_leaves(params):
        if hasattr(leaf, "dtype") and not is_key(leaf):
            inputs.add_parameter(name, leaf)
    for (name, leaf), result in zip(_named_leaves(own), jax.tree.leaves(results), strict=True):
        inputs.add_gradient(name, leaf, result)
    return inputs


def _named_leaves(tree: Any) -> list[tuple[str, Any]]:
    pairs = jax.tree.leaves_with_path(tree)
    return [(jax.tree_util.keystr(path, simple=True, separator="."), leaf) for path, leaf in pairs]


def _settings_in(state: Any) -> StepSettings:
    """Finds the states of Optax's `inject_hyperparams` and `apply_if_finite`."""
    leaves = [(name.rpartition(".")[2], leaf) for name, leaf in _named_leaves(state)]
    rates = [leaf for name, leaf in leaves if name == "learning_rate"]
    return StepSettings(rates, any(name == "notfinite_count" for name, _ in leaves))
