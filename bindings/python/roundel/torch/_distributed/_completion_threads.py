"""Threads that wait for operations, so that futures complete even if the program never waits."""

import threading
from collections import deque
from collections.abc import Callable, Hashable

_lock = threading.Lock()
_queues: dict[Hashable, deque[Callable[[], None]]] = {}
_threads: list[threading.Thread] = []


def enqueue(queue: Hashable, task: Callable[[], None]) -> None:
    """Runs each queue's tasks in order, on a thread that exits when the queue is empty."""
    # Each calling thread gets its own queue, or a callback that waits for a future would deadlock.
    key = (queue, threading.current_thread())
    with _lock:
        if key not in _queues:
            thread = threading.Thread(
                target=_drain, args=(key,), name="roundel-future", daemon=True
            )
            thread.start()
            _threads[:] = [*filter(threading.Thread.is_alive, _threads), thread]
            _queues[key] = deque()
        _queues[key].append(task)


def _drain(key: Hashable) -> None:
    while True:
        with _lock:
            if not _queues[key]:
                del _queues[key]
                return
            task = _queues[key].popleft()
        task()


def join_all() -> None:
    """Runs at shutdown, because a thread that is inside PyTorch at exit crashes the process."""
    for thread in list(_threads):
        if thread is not threading.current_thread():
            thread.join()
