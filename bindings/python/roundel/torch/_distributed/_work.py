"""PyTorch's `Work` interface for asynchronous operations."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._autograd import _profiler_enabled
from typing_extensions import TypeAlias

from roundel import _native
from roundel.common.exceptions import CollectiveTimeoutError, HorovodInternalError
from roundel.torch._distributed import NAME
from roundel.torch._distributed._completion_threads import Task, enqueue

Future: TypeAlias = torch.futures.Future[Any]

_MIN_SWEEP_SIZE = 64
_CAN_SET_EXCEPTION = hasattr(torch._C.Future, "_set_exception")
"""Before PyTorch 2.16, DDP crashes on a failed future unless a callback raised the error."""

_future_lock = threading.Lock()


class Work(dist.Work):
    """The work of a call that has already ended, or that consists of the works `parts`."""

    source: int | None = None
    """For a recv, the sender's rank in the group."""
    is_claimed = False
    """Whether `wait` or `get_future` has been called."""

    def __init__(self, results: list[Tensor], parts: tuple[Work, ...] = ()) -> None:
        super().__init__()
        self._results, self._parts = results, parts

    def wait(self, timeout: timedelta | None = None) -> bool:
        self.is_claimed = True
        return all(each.wait(timeout) for each in self._parts)

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        """Raises the operation's error, because `is_success` never calls a Python subclass."""
        return all(each.is_completed() for each in self._parts)

    def result(self) -> list[Tensor]:
        self.wait()
        return self._results

    def source_rank(self) -> int:
        if self.source is None:
            raise ValueError("only the work of a recv that has ended has a source rank")
        return self.source

    _source_rank = source_rank

    def get_future(self) -> Future:
        future = _future_for(self.result())
        future.set_result(self._results)
        return future


class _Owner(Hashable, Protocol):
    ranks: tuple[int, ...]
    pending: PendingWorks
    failure: Exception | None

    def extend_deadline(self, timeout: float) -> None: ...


class RuntimeWork(Work):
    """The work of one operation of the runtime. Thread-safe: the first thread to wait ends it."""

    _error: Exception | None = None
    _future: Future | None = None
    _is_done = False

    def __init__(
        self, owner: _Owner, handle: int, results: list[Tensor], timeout: float, queue: Hashable
    ) -> None:
        """Works with the same owner and `queue` finish in order. It is None for collectives."""
        dist.Work.__init__(self)
        self._owner, self._handle, self._results = owner, handle, results
        self._timeout, self.queue = timeout, queue
        self._lock = threading.Lock()

    def wait(self, timeout: timedelta | None = None) -> bool:
        self.is_claimed = True
        if _profiler_enabled():
            with torch.profiler.record_function(f"{NAME}:wait"):
                self.complete(timeout)
        else:
            self.complete(timeout)
        if self._error is not None:
            raise self._error
        return True

    def is_completed(self) -> bool:
        return self.try_complete() and self.wait()

    def get_future(self) -> Future:
        self.is_claimed = True
        with _future_lock:
            if self._future is None:
                future = _future_for(self._results)
                self._future = (
                    future if _CAN_SET_EXCEPTION else future.then(lambda _: self.result())
                )
                self._schedule(future)
        return self._future

    def complete(self, timeout: timedelta | None = None) -> None:
        """Waits for the operation, and stores its error instead of raising it."""
        if self._is_done:
            return
        seconds = timeout.total_seconds() if timeout else None
        if seconds:
            self._owner.extend_deadline(seconds)
        if not self._lock.acquire(True, seconds or -1):
            raise CollectiveTimeoutError(f"the operation has not ended within {seconds} s")
        try:
            self._consume_handle(seconds)
        finally:
            self._lock.release()

    def try_complete(self) -> bool:
        if not self._is_done and self._lock.acquire(blocking=False):
            try:
                if not self._is_done and self._is_ready():
                    self._consume_handle(self._timeout)
            finally:
                self._lock.release()
        return self._is_done

    def _schedule(self, future: Future) -> None:
        task = Task(self.complete, lambda: self._complete_future(future))
        enqueue((self._owner, self.queue), task)

    def _complete_future(self, future: Future) -> None:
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

    def _consume_handle(self, timeout: float | None) -> None:
        if self._is_done:
            return
        try:
            outputs = self._wait_for_handle(timeout)
            if self.queue is not None and outputs and isinstance(outputs[0], int):
                self.source = self._owner.ranks.index(outputs[0])
        except Exception as error:  # noqa: BLE001 - raised by `wait`, or through the future.
            self._error = self._owner.failure = error
        except BaseException:
            self._error = HorovodInternalError("the wait for this operation was interrupted")
            raise
        finally:
            self._is_done = True
            self._owner.pending.pop(self, None)

    def _wait_for_handle(self, timeout: float | None) -> Any:
        return _native.wait(self._handle, timeout or self._timeout)


class CudaWork(RuntimeWork):
    """As with NCCL, the current stream waits and the host goes on, unless `wait` has a timeout."""

    def __init__(
        self,
        owner: _Owner,
        handle: int,
        results: list[Tensor],
        timeout: float,
        queue: Hashable,
        stream: torch.cuda.Stream,
    ) -> None:
        super().__init__(owner, handle, results, timeout, queue)
        self._stream = stream
        self._event = torch.cuda.Event()

    def complete(self, timeout: timedelta | None = None) -> None:
        was_done = self._is_done
        super().complete(timeout)
        torch.cuda.current_stream(self._stream.device).wait_event(self._event)
        if timeout and was_done:
            self._event.synchronize()

    def is_completed(self) -> bool:
        return super().is_completed() and self._event.query()

    def _schedule(self, future: Future) -> None:
        """A future with CUDA tensors only orders streams, and so can be completed at once."""
        task = Task(
            lambda: self._on_stream(self.complete),
            lambda: self._on_stream(self._complete_future, future),
        )
        if self.queue is None:
            task.finish()
        else:  # Agreeing on a transfer may need this thread's later calls.
            enqueue((self._owner, self.queue), task)

    def _on_stream(self, function: Callable[..., None], *arguments: Any) -> None:
        with torch.cuda.stream(self._stream):
            function(*arguments)

    def _wait_for_handle(self, timeout: float | None) -> Any:
        if timeout:
            return super()._wait_for_handle(timeout)
        outputs = _native.wait_on_stream(self._handle, self._timeout)
        self._event.record(torch.cuda.current_stream(self._stream.device))
        return outputs


class PendingWorks(dict[RuntimeWork, None]):
    """The works of one group whose handles have not been consumed, oldest first."""

    _sweep_at = _MIN_SWEEP_SIZE

    def add(self, work: RuntimeWork) -> None:
        if len(self) >= self._sweep_at:
            self.sweep()
        self[work] = None

    def complete_collectives(self) -> None:
        for work in list(self):
            if work.queue is None:
                work.complete()

    def complete_sends(self) -> None:
        for work in list(self):
            if isinstance(work.queue, tuple) and work.queue[0] == _native.SEND:
                work.complete()

    def sweep(self) -> None:
        """Frees the tensors of finished works that nobody has waited for."""
        unfinished = set()
        for work in list(self):
            if work.queue not in unfinished and not work.try_complete():
                unfinished.add(work.queue)
        self._sweep_at = max(_MIN_SWEEP_SIZE, 4 * len(self))


def _future_for(results: list[Tensor]) -> Future:
    return torch.futures.Future(devices=list({each.device for each in results if each.is_cuda}))
