"""Autograd for the blocking, out-of-place collectives. The linear ones have Horovod's gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from roundel import _info, _native, _slopes
from roundel._arguments import Call
from roundel._collectives import Collectives
from roundel._compat import zip_strict
from roundel.torch._adapter import TorchAdapter


def input_gradients(
    call: Call, upstream: Sequence[torch.Tensor], rows: list[int], received_splits: Any
) -> Sequence[torch.Tensor]:
    """`rows` has the first dimension of each input that has one."""
    collective, _, members, details = call
    if collective == _native.ALLREDUCE:
        if details[0] == _native.Adasum:
            raise NotImplementedError(_slopes.ADASUM_HAS_NO_GRADIENT)
        return collectives._run((collective, None, members, details), upstream, None)
    if collective == _native.REDUCESCATTER:
        op, prescale, postscale = details
        factor = prescale * postscale * (len(members.ranks) if op == _native.Sum else 1)
        scaled = [gradient * factor for gradient in upstream]
        return list(collectives.grouped_allgather(scaled, process_set=members))
    if collective == _native.ALLTOALL:
        back, _ = collectives.alltoall(upstream[0], received_splits, process_set=members)
        unsent = back.new_zeros((rows[0] - len(back), *back.shape[1:]))
        return [torch.cat([back, unsent]) if len(unsent) else back]

    means = collectives.grouped_allreduce(upstream, process_set=members)
    if collective == _native.BROADCAST:
        return means if _info.rank() == details else [torch.zeros_like(means[0])]
    # Each row includes its rank, because joined ranks contribute no row.
    local_rows = torch.tensor([[_info.rank(), *rows]], device="cpu")
    table = collectives.allgather(local_rows, process_set=members)
    starts = table[table[:, 0] < _info.rank(), 1:].sum(dim=0).tolist()
    return [mean.narrow(0, *own) for mean, *own in zip_strict(means, starts, rows)]


def nonlinear_gradients(
    call: Call, upstream: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    """Like `input_gradients`, for an allreduce with Min, Max or Product."""
    _, _, members, (op, prescale, postscale) = call

    def allreduce(tensors: list[torch.Tensor], op: int) -> list[torch.Tensor]:
        return collectives.grouped_allreduce(tensors, op=op, process_set=members)

    math = _slopes.Arithmetic(
        allreduce, torch.where, torch.eq, torch.Tensor.type_as, torch.ones_like, torch.zeros_like
    )
    slopes = _slopes.slopes(math, op, [_widen(each) * prescale for each in inputs])
    totals = allreduce(list(map(_widen, upstream)), _native.Sum)
    return [
        (total * slope.conj() * (prescale * postscale)).type_as(like)
        for total, slope, like in zip_strict(totals, slopes, inputs)
    ]


def _widen(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float64))


def save_for_gradients(ctx: Any, inputs: Sequence[torch.Tensor]) -> None:
    # Select by dtype, on which all ranks agree. They may disagree on requires_grad.
    kept = [i for i, each in enumerate(inputs) if each.is_floating_point() or each.is_complex()]
    ctx.differentiable, ctx.rows = kept, [inputs[i].shape[0] for i in kept if inputs[i].dim()]


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, timeout: float | None, *inputs: torch.Tensor) -> Any:
        ctx.call = call
        # Autograd is disabled in forward(), so this call does not recurse.
        outputs = collectives._run(call, inputs, timeout)
        save_for_gradients(ctx, inputs)
        ctx.is_nonlinear = call[0] == _native.ALLREDUCE and call[3][0] in _slopes.NONLINEAR_OPS
        if ctx.is_nonlinear:
            ctx.save_for_backward(*(inputs[index] for index in ctx.differentiable))
        ctx.received_splits = outputs[1].tolist() if call[0] == _native.ALLTOALL else None
        return outputs

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        needed = [upstream[index] for index in ctx.differentiable]
        gradients = (
            nonlinear_gradients(ctx.call, needed, ctx.saved_tensors)
            if ctx.is_nonlinear
            else input_gradients(ctx.call, needed, ctx.rows, ctx.received_splits)
        )
        by_input = dict(zip_strict(ctx.differentiable, gradients))
        return (None, None, *map(by_input.get, range(len(ctx.needs_input_grad) - 2)))


class _TorchCollectives(Collectives[torch.Tensor]):
    def _run(self, call: Call, tensors: Sequence[Any], timeout: float | None) -> tuple[Any, ...]:
        if torch.is_grad_enabled() and any(getattr(t, "requires_grad", False) for t in tensors):
            apply: Any = _Collective.apply
            return tuple(apply(call, timeout, *tensors))
        return super()._run(call, tensors, timeout)


collectives = _TorchCollectives(TorchAdapter())
