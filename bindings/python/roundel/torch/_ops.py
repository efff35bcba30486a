"""The blocking collectives as `torch.library` ops, which `torch.compile` keeps in its graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op

from roundel import _process_sets
from roundel._arguments import Call
from roundel._compat import zip_strict
from roundel._native import ALLGATHER, ALLREDUCE, ALLTOALL, BROADCAST, REDUCESCATTER
from roundel._slopes import NONLINEAR_OPS
from roundel.torch._autograd import (
    collectives,
    input_gradients,
    nonlinear_gradients,
    save_for_gradients,
)

# `rows` has the first dimension of each result, where that is known and not the input's. `op` is
# also a broadcast's root.
_SCHEMA = (
    "(Tensor[] tensors, SymInt[]? rows, Tensor? splits, str? name, float? timeout,"
    " SymInt process_set, SymInt op, float prescale, float postscale) -> Tensor[]"
)
# Ranks may record Inductor's CUDA graphs at different steps, so the ops must stay outside them.
_TAGS = [torch.Tag.cudagraph_unsafe]


def trace(call: Call, tensors: Sequence[Any], timeout: float | None) -> tuple[Any, ...]:
    collective, name, members, details = call
    set_id, rows, splits, numbers = _process_sets.id_of(members), None, None, (0, 1.0, 1.0)
    if collective in (ALLREDUCE, REDUCESCATTER):
        numbers = details
    elif collective == BROADCAST:
        numbers = (details, 1.0, 1.0)
    elif details is not None:
        splits = torch.as_tensor(details, device="cpu")
    if collective == REDUCESCATTER:
        size, index = len(members.ranks), members.ranks.index(_process_sets.own_rank)
        rows = [(each.shape[0] + size - 1 - index) // size for each in tensors]
    return tuple(_OPS[collective](list(tensors), rows, splits, name, timeout, set_id, *numbers))


def _to_call(collective: int, splits: Any, name: str | None, set_id: int, *numbers: Any) -> Call:
    details = {ALLREDUCE: numbers, REDUCESCATTER: numbers, BROADCAST: numbers[0]}
    return collective, name, _process_sets._registered[set_id], details.get(collective, splits)


def _forward(
    collective: int, tensors: Any, _: Any, splits: Any, name: Any, timeout: Any, *rest: Any
) -> Any:
    return list(collectives._run(_to_call(collective, splits, name, *rest), tensors, timeout))


def _backward(
    collective: int, upstream: Any, rows: Any, splits: Any, _: Any, __: Any, *rest: Any
) -> Any:
    gradients = input_gradients(_to_call(collective, None, None, *rest), upstream, rows, splits)
    if collective != ALLGATHER:
        return list(gradients)
    # These are slices, and the compiler expects fresh memory.
    return [each.clone(memory_format=torch.contiguous_format) for each in gradients]


def _nonlinear_backward(
    collective: int, tensors: Any, _: Any, __: Any, ___: Any, ____: Any, *rest: Any
) -> Any:
    """`tensors` has the upstream gradients, and then the inputs."""
    upstream, inputs = tensors[: len(tensors) // 2], tensors[len(tensors) // 2 :]
    gradients = nonlinear_gradients(_to_call(collective, None, None, *rest), upstream, inputs)
    # The compiler expects the strides of the fake results.
    results = _fake_nonlinear_gradients(collective, tensors)
    return [result.copy_(each) for result, each in zip_strict(results, gradients)]


def _fake_nonlinear_gradients(_: int, tensors: Any, *rest: Any) -> list[torch.Tensor]:
    return [torch.empty_like(each) for each in tensors[len(tensors) // 2 :]]


def _fake_results(collective: int, tensors: Any, rows: Any, *rest: Any) -> list[torch.Tensor]:
    if collective in (ALLREDUCE, BROADCAST):
        return [torch.empty_like(each) for each in tensors]
    is_forward = not rows
    rows = rows or [torch.library.get_ctx().new_dynamic_size() for _ in tensors]
    results = [each.new_empty((n, *each.shape[1:])) for each, n in zip_strict(tensors, rows)]
    if collective == ALLTOALL and is_forward:
        size = len(_process_sets._registered[int(rest[3])].ranks)
        results.append(torch.empty(size, dtype=torch.int32, device="cpu"))
    return results


def _define(
    name: str, collective: int, run: Callable[..., Any], fake: Callable[..., Any] = _fake_results
) -> Any:
    body = partial(run, collective)
    op = torch.library.custom_op(
        f"roundel::{name}", body, mutates_args=(), schema=_SCHEMA, tags=_TAGS
    )
    op.register_fake(partial(fake, collective))
    # An ordered effect keeps an op whose results are unused, and keeps all in the program's order.
    _register_effectful_op(op._opoverload, _EffectType.ORDERED)
    return op


def _define_with_gradient(name: str, collective: int) -> Any:
    op, gradient_op = (
        _define(name, collective, _forward),
        _define(f"{name}_backward", collective, _backward),
    )

    def save(ctx: Any, inputs: tuple[Any, ...], output: list[torch.Tensor]) -> None:
        save_for_gradients(ctx, inputs[0])
        ctx.count, ctx.rest = len(inputs[0]), inputs[5:]
        ctx.is_nonlinear = collective == ALLREDUCE and inputs[6] in NONLINEAR_OPS
        if ctx.is_nonlinear:
            ctx.save_for_backward(*(inputs[0][index] for index in ctx.differentiable))
        else:
            ctx.save_for_backward(output[1] if collective == ALLTOALL else None)

    def backward(ctx: Any, upstream: list[torch.Tensor]) -> tuple[Any, ...]:
        needed = [upstream[index] for index in ctx.differentiable]
        saved = ctx.saved_tensors
        if ctx.is_nonlinear:
            gradients = _NONLINEAR_GRADIENT([*needed, *saved], None, None, None, None, *ctx.rest)
        else:
            gradients = gradient_op(needed, ctx.rows or None, *saved, None, None, *ctx.rest)
        by_input = dict(zip_strict(ctx.differentiable, gradients))
        return (list(map(by_input.get, range(ctx.count))), *[None] * 8)

    op.register_autograd(backward, setup_context=save)
    return op


_NONLINEAR_GRADIENT = _define(
    "nonlinear_allreduce_backward", ALLREDUCE, _nonlinear_backward, _fake_nonlinear_gradients
)
_OPS = {
    ALLREDUCE: _define_with_gradient("allreduce", ALLREDUCE),
    ALLGATHER: _define_with_gradient("allgather", ALLGATHER),
    BROADCAST: _define_with_gradient("broadcast", BROADCAST),
    ALLTOALL: _define_with_gradient("alltoall", ALLTOALL),
    REDUCESCATTER: _define_with_gradient("reducescatter", REDUCESCATTER),
}
