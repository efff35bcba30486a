"""The JAX primitive that has the runtime's reducer reduce and check the gradients of a step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from roundel import _native
from roundel._compat import zip_strict
from roundel._compression import run_compressed
from roundel._graph_step import DENSE, StepSettings, gradient_line, parameter_line
from roundel._policy import ReductionPolicy
from roundel._process_sets import id_of
from roundel.jax._call import Call
from roundel.jax._derivatives import tangents_of
from roundel.jax._internals import COMMUNICATION
from roundel.jax._library import REDUCER_TARGET
from roundel.jax._order import synchronized
from roundel.jax._primitive import lower_in_order, register_lowering
from roundel.jax._trees import arrays_of

# Its operands are the learning rates, the gradients and the parameters.
_primitive = Primitive("roundel_reducer")
_primitive.multiple_results = True


class _Node(NamedTuple):
    call: Call
    guard: int
    is_loss_scaled: bool
    gradient_layout: str
    parameter_layout: str

    def gradients_in(self, operands: Sequence[Any]) -> Sequence[Any]:
        return operands[1 : 1 + self.gradient_layout.count("\n")]


def reduce_step(
    policy: ReductionPolicy,
    guard_number: int,
    gradients: Mapping[int, tuple[str, Any]],
    parameters: Sequence[tuple[str, Any]],
    settings: StepSettings,
) -> list[Any]:
    """Returns the reduced `gradients`, which are given by position. Each array has a name."""
    if not gradients:
        return []
    node = _Node(
        Call(_native.ALLREDUCE, "gradients", policy.process_set, None, *policy.reduction),
        guard_number,
        bool(settings.is_loss_scaled),
        "".join(gradient_line(DENSE, i, len(gradients), n) for i, (n, _) in gradients.items()),
        "".join(parameter_line(name) for name, _ in parameters),
    )
    rates = [jnp.asarray(each, jnp.float32).ravel() for each in settings.learning_rates]
    all_rates = jnp.concatenate(rates) if rates else np.zeros(0, np.float32)
    values = [value for _, value in parameters]
    return run_compressed(
        lambda arrays: _primitive.bind(all_rates, *arrays, *values, node=node),
        arrays_of([gradient for _, gradient in gradients.values()]),
        policy.compression,  # XLA casts, because on a GPU the reducer does not.
    )


@partial(jax.jit, static_argnums=1)
def _compiled(operands: Sequence[Any], node: _Node) -> Any:
    return _primitive.bind(*operands, node=node)


def _run(*operands: Any, node: _Node) -> Any:
    with synchronized(), jax.disable_jit(False):
        return _compiled(operands, node)


def _abstract_eval(*operands: Any, node: _Node) -> tuple[list[Any], set[Any]]:
    return [each.update(weak_type=False) for each in node.gradients_in(operands)], {COMMUNICATION}


def _lower(context: Any, *operands: Any, node: _Node) -> Any:
    return lower_in_order(
        REDUCER_TARGET,
        context,
        operands,
        name=node.call.name,
        process_set=np.int32(id_of(node.call.process_set)),
        op=np.int32(node.call.op),
        prescale=np.float64(node.call.prescale),
        postscale=np.float64(node.call.postscale),
        guard=np.int32(node.guard),
        is_loss_scaled=np.int32(node.is_loss_scaled),
        gradients=node.gradient_layout,
        parameters=node.parameter_layout,
    )


def _jvp(operands: Sequence[Any], tangents: Sequence[Any], *, node: _Node) -> tuple[Any, Any]:
    results = _primitive.bind(*operands, node=node)
    gradients, tangents = node.gradients_in(operands), node.gradients_in(tangents)
    return results, tangents_of(node.call, gradients, tangents, results)


def _batch(operands: Sequence[Any], axes: Sequence[int | None], *, node: _Node) -> tuple[Any, Any]:
    """Reduces and checks the whole batch as one step."""
    pairs = zip_strict(operands, axes)
    rates, *arrays = (each if axis is None else jnp.moveaxis(each, axis, 0) for each, axis in pairs)
    results = _primitive.bind(rates.ravel(), *arrays, node=node)
    return results, [None if axis is None else 0 for axis in node.gradients_in(axes)]


_primitive.def_impl(_run)
_primitive.def_effectful_abstract_eval(_abstract_eval)
register_lowering(_primitive, _lower)
ad.primitive_jvps[_primitive] = _jvp
batching.primitive_batchers[_primitive] = _batch
