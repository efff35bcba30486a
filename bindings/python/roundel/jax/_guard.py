"""Adds the checks for drifting replicas and for the source of a NaN to a step."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from roundel._guards import GuardInputs, StepSettings
from roundel._process_sets import ProcessSet, id_of
from roundel.jax._internals import COMMUNICATION
from roundel.jax._library import GUARD_TARGET
from roundel.jax._order import synchronized
from roundel.jax._primitive import lower_in_order, refuse_platform

_primitive = Primitive("roundel_guard")
_primitive.multiple_results = True


class _Node(NamedTuple):
    guard: int
    process_set: ProcessSet
    is_loss_scaled: bool
    layout: str


def check_step(
    guard_number: int, inputs: GuardInputs, settings: StepSettings, process_set: ProcessSet
) -> None:
    if not inputs.tensors:
        return
    rates = [jnp.asarray(each, jnp.float32).ravel() for each in settings.learning_rates]
    arrays = [jnp.concatenate(rates) if rates else np.zeros(0, np.float32), *inputs.tensors]
    node = _Node(guard_number, process_set, bool(settings.is_loss_scaled), inputs.layout)
    _primitive.bind(*jax.lax.stop_gradient(arrays), node=node)


@partial(jax.jit, static_argnums=1)
def _compiled(arrays: Sequence[Any], node: _Node) -> None:
    _primitive.bind(*arrays, node=node)


def _run(*arrays: Any, node: _Node) -> list[Any]:
    with synchronized(), jax.disable_jit(False):
        _compiled(arrays, node)
    return []


def _lower(context: Any, *operands: Any, node: _Node) -> Any:
    return lower_in_order(
        GUARD_TARGET,
        context,
        operands,
        guard=np.int32(node.guard),
        name="gradients.check",
        process_set=np.int32(id_of(node.process_set)),
        is_loss_scaled=np.int32(node.is_loss_scaled),
        layout=node.layout,
    )


def _batch(arrays: Sequence[Any], _: Any, *, node: _Node) -> tuple[Any, Any]:
    """Checks the whole batch as one step."""
    return _primitive.bind(arrays[0].ravel(), *arrays[1:], node=node), []


_primitive.def_impl(_run)
_primitive.def_effectful_abstract_eval(lambda *_, node: ([], {COMMUNICATION}))
mlir.register_lowering(_primitive, _lower, platform="cpu")
mlir.register_lowering(_primitive, refuse_platform)
batching.primitive_batchers[_primitive] = _batch
