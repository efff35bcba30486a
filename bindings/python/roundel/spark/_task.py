"""A Spark task, which runs one rank in a process of its own.

Spark reuses its Python processes, so a rank must leave no state in one. The task sends the driver
tuples: its `location`, the lines of `stdout` and `stderr`, and at the `end` the rank's outcome.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge, wait
from typing import IO, Any

from roundel._placement import Location

_DEVICES_VARIABLE = "_ROUNDEL_SPARK_DEVICES"
_PR_SET_PDEATHSIG = 1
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
        with socket.create_connection(self.driver) as link:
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
        # The files have no names, so none is left if Spark kills this process.
        with tempfile.TemporaryFile() as task, tempfile.TemporaryFile() as result:
            folders = [] if self.executable else sys.path
            call: object = (_call_until_orphaned, (os.getpid(), self.call), {})
            task.write(pickle.dumps(folders) + pickle.dumps(call))
            task.flush()
            files = f"/proc/{os.getpid()}/fd"
            redirections = f"3<{files}/{task.fileno()} 4>{files}/{result.fileno()}"
            script = f'exec "$0" -m roundel._task {redirections}'
            with subprocess.Popen(
                ["/bin/sh", "-c", script, self.executable or sys.executable],
                env=environment | {_DEVICES_VARIABLE: devices},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
            ) as rank:
                try:
                    _relay_output(rank, driver)
                finally:
                    # The rank has not been reaped, so its number still names its group.
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(rank.pid, signal.SIGKILL)
            driver.send(("end", rank.returncode, result.read()))
        # A failed task makes Spark kill the others, so wait until the driver has heard from them.
        driver.recv()
        return rank.returncode


def _relay_output(rank: subprocess.Popen[bytes], driver: Connection) -> None:
    """Returns when the rank has exited and its output is sent, or the driver says to stop."""
    assert rank.stdout is not None
    assert rank.stderr is not None
    names: dict[IO[bytes], str] = {rank.stdout: "stdout", rank.stderr: "stderr"}
    partial = dict.fromkeys(names, b"")
    while True:
        has_exited = os.waitid(os.P_PID, rank.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        watched: list[Any] = [driver, *names]
        ready: list[Any] = wait(watched, 0 if has_exited else _POLL_SECONDS)
        if driver in ready:
            return
        for pipe in list(names) if has_exited else ready:
            # After the exit, one read empties the pipe. A child of the rank may keep it open.
            data = os.read(pipe.fileno(), 1 << 20) if pipe in ready else b""
            lines = (partial[pipe] + data).splitlines(keepends=True)
            is_open = bool(data) and not has_exited
            may_grow = is_open and not lines[-1].endswith((b"\n", b"\r"))
            partial[pipe] = lines.pop() if may_grow and len(lines[-1]) < _MAX_LINE_BYTES else b""
            if lines:
                driver.send((names[pipe], lines))
            if not is_open:
                del names[pipe]
        if has_exited:
            return


def _call_until_orphaned(parent: int, call: bytes) -> Any:
    """Runs in the rank, which must end even if Spark kills the task without warning."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        raise SystemExit("Spark has ended this rank's task")
    function, args, kwargs = pickle.loads(call)
    return function(*args, **kwargs)
