"""Threads that wait for operations, so that futures complete even if the program never waits."""

import os
import threading
from collections import deque
from collections.abc import Callable, Hashable
from queue import SimpleQueue

_lock = threading.Lock()
_queues: dict[Hashable, deque[Callable[[], None]]] = {}
_threads: set["_Thread"] = set()
_idle: list["_Thread"] = []
"""They are kept, because starting a thread for each bucket adds 0.5 ms to a step of DDP."""


class _Thread(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="roundel-future", daemon=True)
        self.assignments: SimpleQueue[Hashable] = SimpleQueue()
        """The keys of the queues to drain. None ends the thread."""

    def run(self) -> None:
        while self._drain(self.assignments.get()):
            pass

    def _drain(self, key: Hashable) -> bool:
        while key is not None:
            with _lock:
                if not _queues[key]:
                    del _queues[key]
                    if self in _threads:
                        _idle.append(self)
                    return True
                task = _queues[key].popleft()
            task()
        return False


def enqueue(queue: Hashable, task: Callable[[], None]) -> None:
    """Runs each queue's tasks in order, on a thread that has no other queue meanwhile."""
    # Each calling thread gets its own queue, or a callback that waits for a future would deadlock.
    key = (queue, threading.current_thread())
    with _lock:
        if key not in _queues:
            (_idle.pop() if _idle else _start_thread()).assignments.put(key)
            _queues[key] = deque()
        _queues[key].append(task)


def _start_thread() -> _Thread:
    thread = _Thread()
    thread.start()
    _threads.add(thread)
    return thread


def join_all() -> None:
    """Runs at shutdown, because a thread that is inside PyTorch at exit crashes the process."""
    with _lock:
        threads = list(_threads)
        _threads.clear()
        _idle.clear()
    for thread in threads:
        thread.assignments.put(None)
        if thread is not threading.current_thread():
            thread.join()


os.register_at_fork(after_in_child=_idle.clear)
