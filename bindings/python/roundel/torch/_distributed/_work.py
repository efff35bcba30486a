"""Operations in flight, as PyTorch's `Work`, and the threads that complete their futures."""

import threading
from collections import deque
from collections.abc import Hashable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from roundel import _native
from roundel.common.exceptions import CollectiveTimeoutError, HorovodInternalError

_FEWEST_TO_SWEEP = 64

_unsettled: dict["Work", None] = {}
_sweep_at = _FEWEST_TO_SWEEP


class Work(dist.Work):
    """Any thread may call it. The first to wait takes the runtime's handle and ends the plan."""

    def __init__(
        self,
        handle: int,
        results: list[torch.Tensor],
        timeout: float,
        queue: Hashable,
        source: int | None,
    ) -> None:
        """Works with the same `queue` end in the order of their calls."""
        super().__init__()
        self._handle = handle
        self._results = results
        self._timeout = timeout
        self.queue = queue
        self._source = source
        self._waiting = threading.Lock()
        self._error: Exception | None = None
        self._future: torch.futures.Future[Any] | None = None
        self.is_settled = False
        _remember(self)

    def wait(self, timeout: timedelta | None = None) -> bool:
        self.settle(timeout.total_seconds() if timeout else None)
        if self._error is not None:
            raise self._error
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        if not self.is_settled and self._waiting.acquire(blocking=False):
            try:
                if not self.is_settled and self._would_not_wait():
                    self._take(self._timeout)
            finally:
                self._waiting.release()
        return self.is_settled

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._results

    def source_rank(self) -> int:
        if self._source is None:
            raise ValueError("only the work of a recv has a source rank")
        return self._source

    def get_future(self) -> torch.futures.Future[Any]:
        with _lock:
            if self._future is None:
                gpus = {each.device for each in self._results if each.is_cuda}
                self._future = torch.futures.Future(devices=list(gpus))
                _watch(self, self._future)
        return self._future

    def settle(self, timeout: float | None = None) -> None:
        """Waits, and keeps the operation's error for whoever asks."""
        if not self._waiting.acquire(timeout=-1 if timeout is None else timeout):
            raise CollectiveTimeoutError(f"the operation has not ended within {timeout} s")
        try:
            if not self.is_settled:
                self._take(self._timeout if timeout is None else timeout)
        finally:
            self._waiting.release()

    def complete(self, future: torch.futures.Future[Any]) -> None:
        self.settle()
        if self._error is None:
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
        except BaseException:
            self._error = HorovodInternalError("the wait for this operation was interrupted")
            raise
        finally:
            self.is_settled = True
            _unsettled.pop(self, None)


def unsettled(queue: Hashable) -> list[Work]:
    return [work for work in list(_unsettled) if work.queue == queue]


def _remember(work: Work) -> None:
    """A work that nobody waits for keeps its tensors alive until it is settled here."""
    global _sweep_at
    if len(_unsettled) >= _sweep_at:
        _sweep_at = max(_FEWEST_TO_SWEEP, 2 * sum(not w.is_completed() for w in list(_unsettled)))
    _unsettled[work] = None


_lock = threading.Lock()
_queues: dict[Hashable, deque[tuple[Work, torch.futures.Future[Any]]]] = {}
_watchers: list[threading.Thread] = []


def _watch(work: Work, future: torch.futures.Future[Any]) -> None:
    """Needs the lock. A queue has a thread for as long as it has futures."""
    # A callback may itself wait for a future, which must then not be behind it in its own queue.
    key = (work.queue, threading.current_thread())
    if key not in _queues:
        watcher = threading.Thread(target=_drain, args=(key,), name="roundel-future", daemon=True)
        watcher.start()
        _watchers[:] = [*filter(threading.Thread.is_alive, _watchers), watcher]
        _queues[key] = deque()
    _queues[key].append((work, future))


def _drain(key: Hashable) -> None:
    while True:
        with _lock:
            if not _queues[key]:
                del _queues[key]
                return
            work, future = _queues[key].popleft()
        work.complete(future)


def end_all() -> None:
    """For when the job is left. A thread that is in PyTorch at the exit would crash the process."""
    _unsettled.clear()
    for watcher in list(_watchers):
        if watcher is not threading.current_thread():
            watcher.join()
