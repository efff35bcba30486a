"""Autograd for the blocking, out-of-place collectives, with Horovod's gradient definitions."""

from collections.abc import Sequence
from typing import Any

import torch

from roundel import _info, _native
from roundel._arguments import Call
from roundel._collectives import Collectives
from roundel.torch._adapter import TorchAdapter


def _is_differentiable(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _input_gradients(ctx: Any, upstream: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    collective, _, members, details = ctx.call
    if collective == _native.ALLREDUCE:
        return collectives._run((collective, None, members, details), upstream, None)
    if collective == _native.REDUCESCATTER:
        op, prescale, postscale = details
        factor = prescale * postscale * (len(members.ranks) if op == _native.Sum else 1)
        scaled = [gradient * factor for gradient in upstream]
        return list(collectives.grouped_allgather(scaled, process_set=members))
    if collective == _native.ALLTOALL:
        back, _ = collectives.alltoall(upstream[0], ctx.received_splits, process_set=members)
        unsent = back.new_zeros((ctx.rows[0] - len(back), *back.shape[1:]))
        return [torch.cat([back, unsent]) if len(unsent) else back]

    means = collectives.grouped_allreduce(upstream, process_set=members)
    if collective == _native.BROADCAST:
        return means if _info.rank() == details else [torch.zeros_like(means[0])]
    # Each row includes its rank, because joined ranks contribute no row.
    local_rows = torch.tensor([[_info.rank(), *ctx.rows]], device="cpu")
    rows = collectives.allgather(local_rows, process_set=members)
    starts = rows[rows[:, 0] < _info.rank(), 1:].sum(dim=0).tolist()
    return [mean.narrow(0, *own) for mean, *own in zip(means, starts, ctx.rows, strict=True)]


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, timeout: float | None, *inputs: torch.Tensor) -> Any:
        ctx.call = call
        # Autograd is disabled in forward(), so this call does not recurse.
        outputs = collectives._run(call, inputs, timeout)
        # Select by dtype, on which all ranks agree. They may disagree on requires_grad.
        ctx.differentiable = [i for i, tensor in enumerate(inputs) if _is_differentiable(tensor)]
        ctx.rows = [len(inputs[index]) for index in ctx.differentiable if inputs[index].dim()]
        if call[0] == _native.ALLTOALL:
            ctx.received_splits = outputs[1].tolist()
        return outputs

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients = _input_gradients(ctx, [upstream[index] for index in ctx.differentiable])
        by_input = dict(zip(ctx.differentiable, gradients, strict=True))
        return (None, None, *map(by_input.get, range(len(ctx.needs_input_grad) - 2)))


class _TorchCollectives(Collectives[torch.Tensor]):
    def _run(self, call: Call, tensors: Sequence[Any], timeout: float | None) -> tuple[Any, ...]:
        if torch.is_grad_enabled() and any(getattr(t, "requires_grad", False) for t in tensors):
            apply: Any = _Collective.apply
            return tuple(apply(call, timeout, *tensors))
        return super()._run(call, tensors, timeout)


collectives = _TorchCollectives(TorchAdapter())
