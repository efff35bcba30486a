"""Threads that wait for operations, so that futures complete even if the program never waits."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import NamedTuple

_ORDER_TIMEOUT = 0.01
"""How long a future waits for the previous one's callbacks, which may be waiting for it."""


class Task(NamedTuple):
    wait: Callable[[], None]
    finish: Callable[[], None]
    """Completes the future, and so runs the program's callbacks."""


@dataclass
class _Queue:
    key: Hashable
    tasks: deque[Task] = field(default_factory=deque)
    """A thread is waiting for the first one."""
    last_finish: threading.Event | None = None


_lock = threading.Lock()
_queues: dict[Hashable, _Queue] = {}
_threads: set[_Thread] = set()
_idle: list[_Thread] = []
"""They are kept, because starting a thread for each bucket adds 0.5 ms to a step of DDP."""


class _Thread(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="roundel-future", daemon=True)
        self.assignments: SimpleQueue[_Queue | None] = SimpleQueue()

    def run(self) -> None:
        while queue := self.assignments.get():
            self._run_first(queue)

    def _run_first(self, queue: _Queue) -> None:
        queue.tasks[0].wait()
        finished = threading.Event()
        with _lock:
            task, previous, queue.last_finish = queue.tasks.popleft(), queue.last_finish, finished
            if queue.tasks:
                _assign(queue)
        if previous:
            previous.wait(_ORDER_TIMEOUT)
        task.finish()
        finished.set()
        with _lock:
            if not queue.tasks and queue.last_finish is finished:
                del _queues[queue.key]
            if self in _threads:
                _idle.append(self)


def enqueue(name: Hashable, task: Task) -> None:
    """The operations of the tasks with one name must end in order."""
    # A future that a callback makes need not wait for that callback.
    key = (name, threading.current_thread())
    with _lock:
        queue = _queues.setdefault(key, _Queue(key))
        queue.tasks.append(task)
        if len(queue.tasks) == 1:
            _assign(queue)


def _assign(queue: _Queue) -> None:
    if not _idle:
        thread = _Thread()
        thread.start()
        _threads.add(thread)
        _idle.append(thread)
    _idle.pop().assignments.put(queue)


def join_all() -> None:
    """Runs at shutdown, because a thread that is inside PyTorch at exit crashes the process."""
    while _threads:  # They may start others meanwhile.
        with _lock:
            threads = list(_threads)
            _threads.clear()
            _idle.clear()
        for thread in threads:
            thread.assignments.put(None)
            if thread is not threading.current_thread():
                thread.join()


os.register_at_fork(after_in_child=_idle.clear)
