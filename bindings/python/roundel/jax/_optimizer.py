"""Wraps an Optax transformation so that it reduces across ranks."""

from typing import Any

import jax
import jax.numpy as jnp

from roundel import _native
from roundel._compression import Compressor, NoneCompressor
from roundel._graph_step import StepSettings, new_guard_number
from roundel._policy import ReductionPolicy
from roundel._process_sets import ProcessSet, global_process_set
from roundel._versions import require
from roundel.jax._reducer import reduce_step

# By the parameters' structure. `inject_hyperparams` makes a new optimizer for each update.
_latest_guards: dict[Any, int] = {}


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
    require("optax")
    import optax  # Imported late, because nothing else needs Optax.

    if not all(callable(getattr(optimizer, method, None)) for method in ("init", "update")):
        raise TypeError(f"expected an Optax GradientTransformation, not {optimizer!r}")
    if op == _native.Adasum:
        raise ValueError("an Optax optimizer takes op Average or Sum, not Adasum")
    policy = ReductionPolicy.from_arguments(locals())
    inner = optax.with_extra_args_support(optimizer)
    guards: dict[Any, int] = {}

    def init(params: Any) -> Any:
        structure = jax.tree.structure(params)
        guards[structure] = _latest_guards[structure] = new_guard_number()
        return inner.init(params)

    def guard_number(structure: Any) -> int:
        return guards.get(structure) or _latest_guards.setdefault(structure, new_guard_number())

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> Any:
        if policy.communicates():
            gradients = _named_leaves(updates)
            number = guard_number(jax.tree.structure(updates if params is None else params))
            trained, settings = _trained(params, gradients), _settings_in(state)
            results = reduce_step(policy, number, dict(enumerate(gradients)), trained, settings)
            updates = jax.tree.structure(updates).unflatten(results)
        return inner.update(updates, state, params, **extra_args)

    return optax.GradientTransformationExtraArgs(init, update)


def _trained(params: Any, gradients: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """A parameter without a gradient may be a rank's own state, or have a packed dtype."""
    values = dict(_named_leaves(params))
    dtypes = ((name, getattr(values.get(name), "dtype", int)) for name, _ in gradients)
    return [(name, values[name]) for name, dtype in dtypes if jnp.issubdtype(dtype, jnp.inexact)]


def _named_leaves(tree: Any) -> list[tuple[str, Any]]:
    pairs = jax.tree.leaves_with_path(tree)
    return [(jax.tree_util.keystr(path, simple=True, separator="."), leaf) for path, leaf in pairs]


def _settings_in(state: Any) -> StepSettings:
    """Finds the states of Optax's `inject_hyperparams` and `apply_if_finite`."""
    leaves = [(f".{name}", leaf) for name, leaf in _named_leaves(state)]
    rates = [leaf for name, leaf in leaves if name.endswith(".learning_rate")]
    # Within the `inner_states` of a partition, it protects only some of the parameters.
    skips = (
        name.endswith(".notfinite_count") and ".inner_states." not in name for name, _ in leaves
    )
    return StepSettings(rates, any(skips))
