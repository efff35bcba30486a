"""The JAX primitive behind all collectives, with its evaluation, lowering and batching rules."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from roundel import _native
from roundel._compat import zip_strict
from roundel._process_sets import id_of
from roundel.jax import _eager
from roundel.jax._call import ROW_WISE, Call
from roundel.jax._internals import COMMUNICATION, TOKEN
from roundel.jax._library import TARGET

_NO_TIMEOUT = -1.0

primitive = Primitive("roundel")
primitive.multiple_results = True


def bind(call: Call, arrays: Sequence[Any]) -> list[Any]:
    return list(primitive.bind(*arrays, call=call))


def _run(*arrays: Any, call: Call) -> list[Any]:
    return _eager.run(call, arrays, call.details)[: len(arrays)]


def _abstract_eval(*operands: Any, call: Call) -> tuple[list[Any], set[Any]]:
    results = [
        operand.update(shape=call.result_shape(index, operand.shape), weak_type=False)
        for index, operand in enumerate(operands)
    ]
    return [] if call.collective == _native.SEND else results, {COMMUNICATION}


def lower_in_order(target: str, context: Any, operands: Sequence[Any], **attributes: Any) -> Any:
    """Emits a call of an FFI handler, which a token keeps in order with the other such calls."""
    with_token = context.replace(
        avals_in=[TOKEN, *context.avals_in],
        avals_out=[TOKEN, *context.avals_out],
    )
    token, *results = jax.ffi.ffi_lowering(target, has_side_effect=True)(
        with_token, context.tokens_in.get(COMMUNICATION), *operands, **attributes
    )
    context.set_tokens_out(context.tokens_in.update_tokens(mlir.TokenSet({COMMUNICATION: token})))
    return results


def _lower(context: Any, *operands: Any, call: Call) -> Any:
    return lower_in_order(
        TARGET,
        context,
        operands,
        collective=np.int32(call.collective),
        name=call.name or "",
        process_set=np.int32(id_of(call.process_set)),
        timeout=np.float64(_NO_TIMEOUT if call.timeout is None else call.timeout),
        op=np.int32(call.op),
        prescale=np.float64(call.prescale),
        postscale=np.float64(call.postscale),
        peer=np.int32(call.peer),
    )


def register_lowering(of: Any, rule: Callable[..., Any]) -> None:
    mlir.register_lowering(of, rule, platform="cpu")
    mlir.register_lowering(of, rule, platform="cuda")
    mlir.register_lowering(of, _refuse_platform)


def _refuse_platform(context: Any, *_: Any, **__: Any) -> Any:
    platforms = ", ".join(context.module_context.platforms)
    raise ValueError(
        f"roundel.jax runs on the CPU and on CUDA, not on {platforms}; "
        "set JAX_PLATFORMS=cpu, or put the function's arguments on a CPU device"
    )


def _batch(arrays: Sequence[Any], axes: Sequence[int | None], *, call: Call) -> tuple[Any, Any]:
    """Runs the whole batch as one operation."""
    if call.op == _native.Adasum:
        raise NotImplementedError("vmap cannot batch Adasum, which works on whole tensors")
    batch_axis = 1 if call.collective in ROW_WISE else 0
    moved = [
        array if axis is None else jnp.moveaxis(array, axis, batch_axis)
        for array, axis in zip_strict(arrays, axes)
    ]
    results = bind(call, moved)
    return results, [None if axis is None else batch_axis for axis in axes[: len(results)]]


primitive.def_impl(_run)
primitive.def_effectful_abstract_eval(_abstract_eval)
register_lowering(primitive, _lower)
batching.primitive_batchers[primitive] = _batch
