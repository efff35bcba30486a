"""`run`, which starts the barrier stage, and hears from its tasks over connections of its own."""

from __future__ import annotations

import contextlib
import math
import os
import pickle
import queue
import secrets
import signal
import socket
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any, TextIO, TypeVar

import cloudpickle

from roundel import _placement
from roundel._compat import zip_strict
from roundel._versions import require
from roundel.spark._task import Task

Result = TypeVar("Result")
_Event = tuple[Any, ...]
"""A task's connection or None, then the kind of event, then its details."""

_DEFAULT_START_SECONDS = 600
_STOP_SECONDS = 10


def run(
    fn: Callable[..., Result],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int | None = None,
    start_timeout: float | None = None,
    use_mpi: bool | None = None,
    use_gloo: bool | None = None,
    extra_mpi_args: str | None = None,
    env: Mapping[str, object] | None = None,
    stdout: TextIO | None = None,
    stderr: TextIO | None = None,
    verbose: int = 1,
    nics: str | Iterable[str] | None = None,
    prefix_output_with_timestamp: bool = False,
    executable: str | None = None,
) -> list[Result]:
    """Calls `fn(*args, **kwargs)` on ranks that run in the active Spark session's tasks.

    Args:
        fn: The function to run. It should call `init`.
        args: Its positional arguments.
        kwargs: Its keyword arguments.
        num_proc: The number of ranks. The default is `spark.default.parallelism`.
        start_timeout: How many seconds to wait for Spark to start all tasks at once. The default
            is the variable `HOROVOD_SPARK_START_TIMEOUT`, or 600.
        use_mpi: Only warns, because data goes through TCP between hosts.
        use_gloo: Has no effect.
        extra_mpi_args: Only warns.
        env: Environment variables for the ranks, in addition to the executors' own.
        stdout: The text stream that gets the ranks' output. The default is `sys.stdout`.
        stderr: The same for their errors.
        verbose: With 2, the driver prints each rank's host.
        nics: The only network interfaces to use. The default is those that reach the driver.
        prefix_output_with_timestamp: Starts each line of output with the time.
        executable: The Python interpreter of the ranks. The default is the executors'.

    Returns:
        The results in rank order.

    Raises:
        TimeoutError: Spark did not start all tasks in time.
        RuntimeError: The job failed. The message has the first rank to fail, and its traceback.
    """
    require("pyspark")
    import pyspark  # A rank imports this module, and need not have it.

    context = pyspark.SparkContext._active_spark_context
    if context is None:
        raise RuntimeError("there is no active SparkContext; create a SparkSession first")
    size = context.defaultParallelism if num_proc is None else num_proc
    if not isinstance(size, int) or size < 1:
        raise ValueError(f"num_proc must be a whole number above 0, not {size!r}")
    if start_timeout is None:
        start_timeout = float(os.getenv("HOROVOD_SPARK_START_TIMEOUT") or _DEFAULT_START_SECONDS)
    if not start_timeout > 0:
        raise ValueError(f"start_timeout must be above 0, not {start_timeout!r}")
    if use_mpi or extra_mpi_args:
        warnings.warn("on Spark, Roundel uses TCP between hosts, and not MPI", stacklevel=2)

    interfaces = _placement.interface_names(nics)
    variables = _placement.interface_variables(interfaces)
    variables |= {name: str(value) for name, value in (env or {}).items()}
    call = cloudpickle.dumps((fn, tuple(args), dict(kwargs or {})))
    streams = {"stdout": stdout or sys.stdout, "stderr": stderr or sys.stderr}
    host = context.getConf().get("spark.driver.host")
    group = f"roundel-{secrets.token_hex(8)}"

    server = _Server(context.getConf().get("spark.driver.bindAddress", host))
    task = Task((host, server.port), server.key, call, executable, interfaces)

    def run_stage() -> None:
        try:
            context.setJobGroup(group, "roundel.spark.run", interruptOnCancel=True)
            context.parallelize(range(size), size).barrier().mapPartitions(task).collect()
        except Exception as error:  # noqa: BLE001 - The caller's thread raises it.
            server.events.put((None, "spark", error))

    stage = pyspark.InheritableThread(run_stage, daemon=True)
    job = _Job(server.events, streams, prefix_output_with_timestamp)
    try:
        stage.start()
        job.start(size, start_timeout, variables)
        if verbose >= 2:
            print(f"roundel: started {', '.join(job.names)}", file=streams["stderr"])
        return job.wait()
    except BaseException:
        context.cancelJobGroup(group)
        raise
    finally:
        server.close()
        if job.names:
            stage.join(_STOP_SECONDS)


class _Server:
    """Accepts the tasks that know the key, and puts their messages into `events`."""

    def __init__(self, host: str) -> None:
        family, *_, address = socket.getaddrinfo(host.strip("[]"), 0, type=socket.SOCK_STREAM)[0]
        self._listener = socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
        self.port: int = self._listener.getsockname()[1]
        self.key = secrets.token_bytes(32)
        self.events: queue.SimpleQueue[_Event] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._tasks: list[Connection] = []
        self._is_closed = False
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        """Tells each task to stop its rank."""
        with self._lock:
            self._is_closed = True
            for task in self._tasks:
                with contextlib.suppress(OSError):
                    task.send(None)
        self._listener.shutdown(socket.SHUT_RDWR)  # Wakes the thread that accepts.

    def _accept(self) -> None:
        with self._listener, contextlib.suppress(OSError):
            while True:
                link = self._listener.accept()[0]
                link.settimeout(None)
                task = Connection(link.detach())
                threading.Thread(target=self._listen_to, args=(task,), daemon=True).start()

    def _listen_to(self, task: Connection) -> None:
        try:
            deliver_challenge(task, self.key)
            answer_challenge(task, self.key)
            with self._lock:
                if self._is_closed:
                    return
                self._tasks.append(task)
            while True:
                self.events.put((task, *task.recv()))
        except (AuthenticationError, EOFError, OSError):
            self.events.put((task, "lost"))
        finally:
            with self._lock:
                task.close()


class _Job:
    def __init__(
        self, events: queue.SimpleQueue[_Event], streams: Mapping[str, TextIO], has_time: bool
    ) -> None:
        self._events, self._streams, self._has_time = events, streams, has_time
        self._ranks: dict[Connection, int] = {}
        self.names: list[str] = []

    def start(self, size: int, seconds: float, variables: Mapping[str, str]) -> None:
        deadline = time.monotonic() + seconds
        arrived: dict[int, tuple[Connection, _placement.Location]] = {}
        while len(arrived) < size:
            if (event := self._next(deadline)) is None:
                raise TimeoutError(
                    f"{len(arrived)} of {size} Spark tasks have reached the driver within the "
                    f"start_timeout of {seconds:g} s. The cluster must run all of them at once"
                )
            task, kind, *details = event
            if kind == "spark":
                raise RuntimeError(f"Spark cannot run {size} ranks: {details[0]}") from details[0]
            if kind == "location":
                arrived[details[0]] = (task, details[1])
        tasks, locations = zip_strict(*(arrived[partition] for partition in range(size)))
        order = _placement.rank_order(locations)
        ranks = _placement.job_variables([locations[index] for index in order])
        for rank, (index, own) in enumerate(zip_strict(order, ranks)):
            self._ranks[tasks[index]] = rank
            self.names.append(f"rank {rank} ({own['ROUNDEL_HOSTNAME']})")
            with contextlib.suppress(OSError):  # `wait` reports the lost task.
                tasks[index].send({**variables, **own})

    def wait(self) -> list[Any]:
        """Returns the results, or raises for the rank that failed first."""
        outcomes: dict[int, bytes] = {}
        last_error = [""] * len(self.names)
        failure, deadline = None, math.inf
        while len(outcomes) < len(self.names) and (event := self._next(deadline)):
            task, kind, *details = event
            rank = self._ranks.get(task)
            if kind == "spark":
                raise RuntimeError(failure or f"Spark ended the job: {details[0]}") from details[0]
            if rank is None or rank in outcomes:
                continue
            if kind in self._streams:
                line = self._print(rank, kind, details[0])
                last_error[rank] = line if kind == "stderr" else last_error[rank]
                continue
            if kind == "lost":
                raise RuntimeError(f"{self.names[rank]} was lost with its Spark task")
            status, outcomes[rank] = details
            if status == 0 and outcomes[rank]:
                continue
            message = f"{self.names[rank]} {_describe(status, outcomes[rank], last_error[rank])}"
            if "exceptions.PeerError: " not in message:
                raise RuntimeError(message)
            failure = failure or message
            deadline = min(deadline, time.monotonic() + _placement.GRACE_SECONDS)
        if failure:
            raise RuntimeError(failure)
        return [self._result(rank, outcomes[rank]) for rank in range(len(self.names))]

    def _result(self, rank: int, outcome: bytes) -> Any:
        if outcome.startswith(b"Traceback"):  # From sys.exit(0).
            raise RuntimeError(f"{self.names[rank]} exited without returning a result")
        return pickle.loads(outcome)

    def _next(self, deadline: float) -> _Event | None:
        left = None if deadline == math.inf else max(deadline - time.monotonic(), 0)
        try:
            return self._events.get(timeout=left)
        except queue.Empty:
            return None

    def _print(self, rank: int, stream: str, lines: list[bytes]) -> str:
        """Returns the last line."""
        prefix = f"{time.ctime() if self._has_time else ''}[{rank}]<{stream}>:"
        texts = [line.decode(errors="replace") for line in lines]
        for text in texts:
            self._streams[stream].write(prefix + text + "\n" * (not text.endswith(("\n", "\r"))))
        self._streams[stream].flush()
        return texts[-1].strip()


def _describe(status: int, outcome: bytes, last_error: str) -> str:
    if status < 0:
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"
    if b"Traceback (most recent call last)" in outcome:
        return f"failed:\n\n{outcome.decode(errors='replace').rstrip()}"
    said = f"; its last line on stderr was: {last_error}" if last_error else ""
    return f"exited with status {status} and no result{said}"
