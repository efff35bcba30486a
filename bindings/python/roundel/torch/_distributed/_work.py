"""PyTorch's `Work` interface for asynchronous operations."""

import threading
from collections.abc import Callable, Hashable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from roundel import _native
from roundel.common.exceptions import CollectiveTimeoutError, DeadlockError, HorovodInternalError
from roundel.torch._distributed import _completion_threads

_MIN_SWEEP_SIZE = 64
_CAN_SET_EXCEPTION = hasattr(torch._C.Future, "_set_exception")
"""Before PyTorch 2.16, DDP crashes on a failed future unless a callback raised the error."""

_pending: dict["Work", None] = {}
_sweep_at = _MIN_SWEEP_SIZE
_future_lock = threading.Lock()


class Work(dist.Work):
    """Thread-safe. The first thread to wait consumes the handle and runs `Operation.finish`."""

    def __init__(
        self,
        handle: int,
        results: list[torch.Tensor],
        timeout: float,
        queue: Hashable,
        source: int | None,
        on_deadlock: Callable[[], None],
    ) -> None:
        """The futures of works with the same `queue` complete in order, on one thread."""
        super().__init__()
        self._handle = handle
        self._results = results
        self._timeout = timeout
        self.queue = queue
        self._source = source
        self._on_deadlock = on_deadlock
        self._wait_lock = threading.Lock()
        self._error: Exception | None = None
        self._future: torch.futures.Future[Any] | None = None
        self._is_done = False
        _track(self)

    def wait(self, timeout: timedelta | None = None) -> bool:
        self.complete(timeout.total_seconds() if timeout else None)
        if self._error is not None:
            raise self._error
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        """Raises the operation's error, because `is_success` never calls a Python subclass."""
        return self.try_complete() and self.wait()

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._results

    def source_rank(self) -> int:
        if self._source is None:
            raise ValueError("only the work of a recv has a source rank")
        return self._source

    def get_future(self) -> torch.futures.Future[Any]:
        with _future_lock:
            if self._future is None:
                gpus = {each.device for each in self._results if each.is_cuda}
                future = torch.futures.Future[Any](devices=list(gpus))
                self._future = (
                    future if _CAN_SET_EXCEPTION else future.then(lambda _: self.result())
                )
                _completion_threads.enqueue(self.queue, lambda: self._complete_future(future))
        return self._future

    def complete(self, timeout: float | None = None) -> None:
        """Waits for the operation, and stores its error instead of raising it."""
        if not self._wait_lock.acquire(timeout=-1 if timeout is None else timeout):
            raise CollectiveTimeoutError(f"the operation has not ended within {timeout} s")
        try:
            if not self._is_done:
                self._wait_for_handle(self._timeout if timeout is None else timeout)
        finally:
            self._wait_lock.release()

    def try_complete(self) -> bool:
        if not self._is_done and self._wait_lock.acquire(blocking=False):
            try:
                if not self._is_done and self._is_ready():
                    self._wait_for_handle(self._timeout)
            finally:
                self._wait_lock.release()
        return self._is_done

    def _complete_future(self, future: torch.futures.Future[Any]) -> None:
        self.complete()
        if self._error is None or not _CAN_SET_EXCEPTION:
            future.set_result(self._results)
        else:
            future.set_exception(self._error)

    def _is_ready(self) -> bool:
        try:
            return _native.poll(self._handle)
        except (HorovodInternalError, ValueError):  # The job has ended; the wait reports why.
            return True

    def _wait_for_handle(self, timeout: float) -> None:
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
            self._is_done = True
            _pending.pop(self, None)


def pending_works(queue: Hashable) -> list[Work]:
    return [work for work in list(_pending) if work.queue == queue]


def clear_pending() -> None:
    _pending.clear()


def _track(work: Work) -> None:
    """Tracks a work, and completes finished ones at times, so that unawaited tensors are freed."""
    global _sweep_at
    if len(_pending) >= _sweep_at:
        _sweep_at = max(_MIN_SWEEP_SIZE, 2 * sum(not w.try_complete() for w in list(_pending)))
    _pending[work] = None
