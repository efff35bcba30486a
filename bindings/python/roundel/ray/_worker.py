"""The actors, and what the driver tells them."""

from __future__ import annotations

import os
import secrets
import socket
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ray

from roundel import _job, _membership, _native
from roundel._placement import Location
from roundel.ray import ray_logger

Function = Callable[[Any], Any]
"""Takes the worker's executable, which is None if there is none."""

EXITED = "exited"
"""The kind of an elastic worker's last report."""
_CREDENTIALS = struct.Struct("3i")


@dataclass(frozen=True)
class Setup:
    """What each worker gets before its first call."""

    variables: Mapping[str, str]
    make_executable: Callable[[], Any]


class Worker:
    """One rank. Ray calls its methods one at a time, on the main thread."""

    _name = "a worker"
    _executable: Any = None

    def __repr__(self) -> str:
        """Ray shows this before the worker's output, and in its errors."""
        return self._name

    def locate(self, interfaces: Sequence[str]) -> tuple[Location, str]:
        """Also returns Ray's id of the node."""
        location = Location.here(ray.util.get_node_ip_address(), ray.get_gpu_ids(), interfaces)
        return location, ray.get_runtime_context().get_node_id()

    def set_up(self, name: str, variables: Mapping[str, str], setup: Setup) -> None:
        self._name = name
        os.environ.update({**variables, **setup.variables})
        self._executable = setup.make_executable()

    def call(self, function: Function, log_queue: Any = None) -> Any:
        ray_logger._queue = log_queue
        try:
            return function(self._executable)
        finally:
            ray_logger._queue = None

    def call_or_leave(self, function: Function) -> Any:
        """For a call that no driver watches: the other ranks must not wait for this one."""
        try:
            return self.call(function)
        except Exception:
            self.leave()
            raise

    def leave(self, waits_for_others: bool = False) -> None:
        """Does what a process does at its exit, which Ray skips when it ends an actor."""
        if _native.is_initialized():
            _job._leave(waits_for_others)


class ElasticWorker(Worker):
    """Also stands in for roundelrun's agent, so it needs a thread for each of its three methods."""

    THREADS = 3

    def __init__(self) -> None:
        address = f"roundel-{secrets.token_hex(16)}"
        os.environ["ROUNDEL_LOBBY"] = f"@{address}"
        self._listener = socket.create_server(f"\0{address}", family=socket.AF_UNIX)
        self._connection: socket.socket | None = None

    def run(self, name: str, variables: Mapping[str, str], task: list[Any]) -> Any:
        """`task` holds a reference, since Ray would skip this call if it could not unpickle it."""
        os.environ.update(variables)
        try:
            setup, function, queue = ray.get(task[0])
            self.set_up(name, variables, setup)
            result = self.call(function, queue)
            self.leave(waits_for_others=True)
            return result
        finally:
            # It follows the other reports, so the driver has them before it learns the outcome.
            _membership.report(EXITED)

    def next_report(self) -> str:
        while self._connection is None:
            connection = self._listener.accept()[0]
            peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            if _CREDENTIALS.unpack(peer)[0] == os.getpid():
                self._listener.close()
                _membership.read_frame(connection)  # The worker's number.
                self._connection = connection
            else:
                connection.close()
        return _membership.read_frame(self._connection)

    def notify(self, notice: str, _previous: None) -> None:
        """Ray waits for the result of the previous call, which keeps the notices in order."""
        if self._connection is not None:
            _membership.send_frame(self._connection, notice)


def describe_failure(error: Exception) -> str:
    """Returns what happened to a worker, to follow its name."""
    cause = error.cause if isinstance(error, ray.exceptions.RayTaskError) else error
    if isinstance(cause, ray.exceptions.RaySystemError):
        what = "returned a result that the driver cannot read" if cause is error else "failed"
        return f"{what}: {cause.client_exc!r}"
    if cause is not error:
        return f"raised {type(cause).__name__}: {cause}"
    return f"was lost: {' '.join(str(error).split())}"
