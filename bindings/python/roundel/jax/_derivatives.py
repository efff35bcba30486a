"""Differentiates each collective as a function of all members' arrays.

`grad` therefore gives each rank the gradient of the sum of all ranks' losses, with respect to that
rank's own arguments.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from roundel import _info, _native, _slopes
from roundel._compat import zip_strict
from roundel.jax._call import Call
from roundel.jax._primitive import bind, primitive


def _jvp(arrays: Sequence[Any], tangents: Sequence[Any], *, call: Call) -> tuple[Any, Any]:
    if call.op == _native.Adasum:
        raise NotImplementedError(_slopes.ADASUM_HAS_NO_GRADIENT)
    results = bind(call, arrays)
    for index, (array, result) in enumerate(zip_strict(arrays, results)):
        if result.shape != call.result_shape(index, jnp.shape(array)):
            raise ValueError("under grad, all ranks must give the same number of rows")
    return results, tangents_of(call, arrays, tangents, results)


def tangents_of(
    call: Call, arrays: Sequence[Any], tangents: Sequence[Any], results: Sequence[Any]
) -> list[Any]:
    """Returns the tangents of `results`, given those of `arrays`."""
    # Select by dtype, on which all ranks agree. They may disagree on which tangents are zero.
    floats = [i for i, each in enumerate(results) if jnp.issubdtype(each.dtype, jnp.inexact)]
    if call.gathered_rows:
        call = replace(call, gathered_rows=tuple(call.gathered_rows[i] for i in floats))
    in_tangents = [ad.instantiate_zeros(tangents[i]) for i in floats]
    if call.op in _slopes.NONLINEAR_OPS:
        out_tangents = _nonlinear_tangents(call, [arrays[i] for i in floats], in_tangents)
    else:
        out_tangents = bind(call, in_tangents)
    by_index = dict(zip_strict(floats, out_tangents))
    zeros = (ad.Zero(jax.typeof(each).to_tangent_aval()) for each in results)
    return [by_index.get(index, zero) for index, zero in enumerate(zeros)]


def _nonlinear_tangents(call: Call, arrays: list[Any], tangents: list[Any]) -> list[Any]:
    def allreduce(arrays: list[Any], op: int) -> list[Any]:
        return bind(replace(call, op=op, prescale=1.0, postscale=1.0), arrays)

    math = _slopes.Arithmetic(
        allreduce, jnp.where, jnp.equal, _cast_like, jnp.ones_like, jnp.zeros_like
    )
    slopes = _slopes.slopes(math, call.op, [_widen(each) * call.prescale for each in arrays])
    terms = [slope * _widen(tangent) for slope, tangent in zip_strict(slopes, tangents)]
    return list(map(_cast_like, bind(replace(call, op=_native.Sum), terms), arrays))


def _cast_like(array: Any, like: Any) -> Any:
    return jnp.asarray(array, jnp.result_type(like))


def _widen(array: Any) -> Any:
    """Python's types stand for the widest that JAX is configured to use."""
    return jnp.asarray(array, complex if jnp.iscomplexobj(array) else float)


def _transpose(cotangents: Sequence[Any], *operands: Any, call: Call) -> list[Any]:
    upstream = [ad.instantiate_zeros(each) for each in cotangents]
    back = replace(call, name=call.name and f"{call.name}.gradient")
    if call.collective == _native.ALLGATHER:
        scatter = replace(back, collective=_native.REDUCESCATTER, op=_native.Sum)
        results = bind(scatter, upstream)
    elif call.collective == _native.REDUCESCATTER:
        results = _gather_shares(back, upstream, operands)
    elif call.collective == _native.BROADCAST:
        results = bind(replace(back, collective=_native.ALLREDUCE, op=_native.Sum), upstream)
        if _info.rank() != call.peer:
            results = [jnp.zeros_like(each) for each in results]
    else:
        results = bind(back, upstream)
    return [
        result if ad.is_undefined_primal(operand) else None
        for result, operand in zip_strict(results, operands)
    ]


def _gather_shares(scatter: Call, shares: Sequence[Any], operands: Sequence[Any]) -> list[Any]:
    factor = scatter.prescale * scatter.postscale
    if scatter.op == _native.Average:
        factor /= len(scatter.process_set.ranks)
    rows = tuple(
        (each.aval if ad.is_undefined_primal(each) else each).shape[0] for each in operands
    )
    gather = Call(
        _native.ALLGATHER, scatter.name, scatter.process_set, scatter.timeout, gathered_rows=rows
    )
    return bind(gather, [share * factor for share in shares])


def register() -> None:
    ad.primitive_jvps[primitive] = _jvp
    ad.primitive_transposes[primitive] = _transpose
