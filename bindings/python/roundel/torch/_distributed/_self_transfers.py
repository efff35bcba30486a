"""Sends of a rank to itself, which a ring of one rank makes."""

from __future__ import annotations

from collections import defaultdict, deque
from datetime import timedelta

import torch
from torch import Tensor

from roundel.common.exceptions import DeadlockError, MismatchError
from roundel.torch._distributed._work import Work


class _End(Work):
    is_matched = False

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self.is_matched:
            raise DeadlockError(
                "this rank waits for a transfer to itself before it has called both isend and irecv"
            )
        return super().wait(timeout)

    def is_completed(self) -> bool:
        return self.is_matched


class SelfTransfers:
    def __init__(self) -> None:
        self._unmatched: dict[tuple[int, bool], deque[tuple[Tensor, _End]]] = defaultdict(deque)

    def start(self, tensor: Tensor, tag: int, is_send: bool) -> Work:
        """Copies the tensor once both ends have been started."""
        end = _End([tensor])
        if not (opposite := self._unmatched[tag, not is_send]):
            self._unmatched[tag, is_send].append((tensor, end))
            return end
        other, other_end = opposite[0]
        source, target = (tensor, other) if is_send else (other, tensor)
        if (source.dtype, source.shape) != (target.dtype, target.shape):
            raise MismatchError(
                f"this rank sends itself {source.dtype} {list(source.shape)}, but receives into "
                f"{target.dtype} {list(target.shape)}"
            )
        opposite.popleft()
        with torch.inference_mode():
            target.data.copy_(source)
        end.is_matched = other_end.is_matched = True
        return end
