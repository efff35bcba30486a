"""A Spark task, which runs one rank in a process of its own.

Spark reuses its Python processes, so a rank must leave no state in one. The task sends the driver
tuples: its `location`, the lines of `stdout` and `stderr`, what the function `returned` or
`raised`, and at the `end` the rank's exit status.
"""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, answer_challenge, deliver_challenge, wait
from typing import Any

from roundel._placement import Location
from roundel._rendezvous import tcp_address

_DEVICES_VARIABLE = "_ROUNDEL_SPARK_DEVICES"
_POLL_SECONDS = 0.1
_MAX_LINE_BYTES = 1 << 16


def get_available_devices() -> list[str]:
    """Returns the GPUs that Spark gave this rank's task, as indices among the visible GPUs."""
    return os.environ.get(_DEVICES_VARIABLE, "").split()


@dataclass(frozen=True)
class Task:
    driver: tuple[str, int]
    key: bytes
    call: bytes
    """The pickled function, arguments and keyword arguments."""
    executable: str | None
    interfaces: Sequence[str]

    def __call__(self, _: object) -> Iterator[None]:
        from pyspark import BarrierTaskContext  # A rank imports this module, and need not have it.

        context = BarrierTaskContext.get()
        gpu = context.resources().get("gpu")
        try:
            link = socket.create_connection(self.driver)
        except OSError as error:
            where = tcp_address(*self.driver)
            message = f"{socket.gethostname()} cannot reach the driver at {where}: {error}"
            raise ConnectionError(message) from None
        with link:
            link.settimeout(None)
            address = link.getsockname()[0]
            driver = Connection(link.detach())
        with driver:
            answer_challenge(driver, self.key)
            deliver_challenge(driver, self.key)
            location = Location.here(address, gpu.addresses if gpu else (), self.interfaces)
            driver.send(("location", context.partitionId(), location))
            variables = driver.recv()
            if variables is None or self._run_rank(driver, variables, location) != 0:
                raise RuntimeError("the job has failed; roundel.spark.run raises the cause")
        return iter(())

    def _run_rank(self, driver: Connection, variables: Mapping[str, str], here: Location) -> int:
        visible = variables.get("CUDA_VISIBLE_DEVICES", "").split(",")
        devices = " ".join(str(visible.index(gpu)) for gpu in here.gpus if gpu in visible)
        environment = {"PYTHONUNBUFFERED": "1", **os.environ, **variables}
        try:
            status = self._supervise(driver, environment | {_DEVICES_VARIABLE: devices})
        except OSError as error:
            driver.send(("raised", False, f"Its task could not run it: {error}"))
            status = 1
        driver.send(("end", status))
        # A failed task makes Spark kill the others, so wait until the driver has heard from them.
        driver.recv()
        return status

    def _supervise(self, driver: Connection, environment: Mapping[str, str]) -> int:
        ours, theirs = Pipe()
        program = [self.executable or sys.executable, "-m", "roundel.spark._rank"]
        with ours, theirs:
            rank = subprocess.Popen(
                [*program, str(os.getpid()), str(theirs.fileno())],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
            theirs.close()
            with rank:
                try:
                    with contextlib.suppress(ConnectionError):  # The exit status says why.
                        ours.send(([] if self.executable else sys.path, self.call))
                    _relay(rank, ours, driver)
                finally:
                    # The rank has not been reaped, so its number still names its group.
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(rank.pid, signal.SIGKILL)
        return rank.returncode


def _relay(rank: subprocess.Popen[bytes], outcome: Connection, driver: Connection) -> None:
    """Returns when the rank has exited and all it said is sent, or the driver says to stop."""
    assert rank.stdout is not None
    assert rank.stderr is not None
    streams = {rank.stdout: _Lines("stdout", driver), rank.stderr: _Lines("stderr", driver)}
    watched: list[Any] = [driver, outcome, *streams]
    has_exited = False
    while not has_exited:
        # After the exit, one read empties a pipe. A child of the rank may keep it open.
        has_exited = bool(os.waitid(os.P_PID, rank.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT))
        ready: list[Any] = wait(watched, 0 if has_exited else _POLL_SECONDS)
        if driver in ready:
            break
        if outcome in ready:
            watched.remove(outcome)
            with contextlib.suppress(EOFError, OSError):
                driver.send_bytes(outcome.recv_bytes())
        for pipe in streams.keys() & ready:
            if data := os.read(pipe.fileno(), 1 << 20):
                streams[pipe].add(data)
            else:
                watched.remove(pipe)
    for lines in streams.values():
        lines.finish()


@dataclass
class _Lines:
    """Sends the driver whole lines of a stream, so that those of different ranks do not mix."""

    stream: str
    driver: Connection
    rest: bytes = b""

    def add(self, data: bytes) -> None:
        lines = (self.rest + data).splitlines(keepends=True)
        may_grow = not lines[-1].endswith((b"\n", b"\r")) and len(lines[-1]) < _MAX_LINE_BYTES
        self.rest = lines.pop() if may_grow else b""
        if lines:
            self.driver.send((self.stream, lines))

    def finish(self) -> None:
        if self.rest:
            self.driver.send((self.stream, [self.rest]))
