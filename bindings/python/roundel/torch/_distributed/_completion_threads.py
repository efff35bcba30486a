"""Threads that wait in the program's place, so that futures complete by themselves."""

import threading
from collections import deque
from collections.abc import Callable, Hashable

_lock = threading.Lock()
_queues: dict[Hashable, deque[Callable[[], None]]] = {}
_threads: list[threading.Thread] = []


def enqueue(queue: Hashable, task: Callable[[], None]) -> None:
    """The tasks of a queue run in order, on a thread that lasts for as long as there are any."""
    # A callback may itself wait for a future, which must then not be behind it in its own queue.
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
    """For when the job is left. A thread that is in PyTorch at the exit would crash the process."""
    for thread in list(_threads):
        if thread is not threading.current_thread():
            thread.join()
