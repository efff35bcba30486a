"""Operations in flight, as PyTorch's `Work`."""

import threading
from collections.abc import Callable, Hashable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from roundel import _native
from roundel.common.exceptions import CollectiveTimeoutError, DeadlockError, HorovodInternalError
from roundel.torch._distributed import _watchers

_FEWEST_TO_SWEEP = 64
_CAN_SET_EXCEPTION = hasattr(torch._C.Future, "_set_exception")
"""Before PyTorch 2.16, DDP crashes on a future's error, unless a callback has raised it."""

_unsettled: dict["Work", None] = {}
_sweep_at = _FEWEST_TO_SWEEP
_making_future = threading.Lock()


class Work(dist.Work):
    """Any thread may call it. The first to wait takes the runtime's handle and ends the plan."""

    def __init__(
        self,
        handle: int,
        results: list[torch.Tensor],
        timeout: float,
        queue: Hashable,
        source: int | None,
        on_deadlock: Callable[[], None],
    ) -> None:
        """Works with the same `queue` end in the order of their calls."""
        super().__init__()
        self._handle = handle
        self._results = results
        self._timeout = timeout
        self.queue = queue
        self._source = source
        self._on_deadlock = on_deadlock
        self._waiting = threading.Lock()
        self._error: Exception | None = None
        self._future: torch.futures.Future[Any] | None = None
        self._is_settled = False
        _remember(self)

    def wait(self, timeout: timedelta | None = None) -> bool:
        self.settle(timeout.total_seconds() if timeout else None)
        if self._error is not None:
            raise self._error
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        """Raises if it has failed, since PyTorch's `is_success` never asks a Python subclass."""
        return self.try_to_settle() and self.wait()

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._results

    def source_rank(self) -> int:
        if self._source is None:
            raise ValueError("only the work of a recv has a source rank")
        return self._source

    def get_future(self) -> torch.futures.Future[Any]:
        with _making_future:
            if self._future is None:
                gpus = {each.device for each in self._results if each.is_cuda}
                future = torch.futures.Future[Any](devices=list(gpus))
                self._future = (
                    future if _CAN_SET_EXCEPTION else future.then(lambda _: self.result())
                )
                _watchers.enqueue(self.queue, lambda: self._complete(future))
        return self._future

    def settle(self, timeout: float | None = None) -> None:
        """Waits, and keeps the operation's error for whoever asks."""
        if not self._waiting.acquire(timeout=-1 if timeout is None else timeout):
            raise CollectiveTimeoutError(f"the operation has not ended within {timeout} s")
        try:
            if not self._is_settled:
                self._take(self._timeout if timeout is None else timeout)
        finally:
            self._waiting.release()

    def try_to_settle(self) -> bool:
        if not self._is_settled and self._waiting.acquire(blocking=False):
            try:
                if not self._is_settled and self._would_not_wait():
                    self._take(self._timeout)
            finally:
                self._waiting.release()
        return self._is_settled

    def _complete(self, future: torch.futures.Future[Any]) -> None:
        self.settle()
        if self._error is None or not _CAN_SET_EXCEPTION:
            future.set_result(self._results)
        else:
            future.set_exception(self._error)

    def _would_not_wait(self) -> bool:
        try:
            return _native.poll(self._handle)
        except (HorovodInternalError, ValueError):  # The job is over, as the wait will say.
            return True

    def _take(self, timeout: float) -> None:
        try:
            _native.wait(self._handle, timeout)
        except Exception as error:  # noqa: BLE001 - raised by `wait`, or through the future.
            self._error = error
            if isinstance(error, DeadlockError):
                self._on_deadlock()
        except BaseException:
            self._error = HorovodInternalError("the wait for this operation was interrupted")
            raise
        finally:
            self._is_settled = True
            _unsettled.pop(self, None)


def unsettled(queue: Hashable) -> list[Work]:
    return [work for work in list(_unsettled) if work.queue == queue]


def forget_all() -> None:
    _unsettled.clear()


def _remember(work: Work) -> None:
    """A work that nobody waits for keeps its tensors alive until it is settled here."""
    global _sweep_at
    if len(_unsettled) >= _sweep_at:
        _sweep_at = max(_FEWEST_TO_SWEEP, 2 * sum(not w.try_to_settle() for w in list(_unsettled)))
    _unsettled[work] = None
