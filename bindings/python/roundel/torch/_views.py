"""Makes gradients views of their bucket, so that a GPU reduces them without packing them.

Gradients move only in an optimizer's first round, and only if that backward pass has created them.
Otherwise the program or a CUDA graph may know their addresses. They stay until set to None.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch

from roundel import _native
from roundel._compat import zip_strict
from roundel.torch._gradient import Gradient

DEVICE = "cuda"  # The CPU's transports read each gradient where it is.


def move_into_buckets(reducer: "_native.Reducer", gradients: Iterable[Gradient]) -> None:
    buckets = defaultdict[tuple[int, torch.dtype], dict[int, Gradient]](dict)
    for each in gradients:
        bucket, position = _native.reducer_locate(reducer, each.index)
        if bucket and _can_move(grad := each.param.grad):
            buckets[bucket, grad.dtype][position] = each
    for members in buckets.values():
        if len(grads := [members[position].param.grad for position in sorted(members)]) > 1:
            flat = torch.cat([grad.view(-1) for grad in grads])
            for grad, part in zip_strict(grads, flat.split([g.numel() for g in grads])):
                if grad.is_cuda:  # Another stream may have allocated the old memory.
                    grad.record_stream(torch.cuda.current_stream(grad.device))
                grad.data = part.view_as(grad)
            for each in members.values():
                each.is_in_bucket = True


def _can_move(grad: Any) -> bool:
    if type(grad) is not torch.Tensor or grad.device.type != DEVICE or grad.requires_grad:
        return False
    is_captured = grad.is_cuda and torch.cuda.is_current_stream_capturing()
    return grad.layout is torch.strided and grad.is_contiguous() and not is_captured
