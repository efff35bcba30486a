"""`run`, which starts the barrier stage, and hears from its tasks over connections of its own."""

from __future__ import annotations

import contextlib
import os
import queue
import secrets
import socket
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any, TextIO, TypeVar

import cloudpickle

from roundel import _placement
from roundel._versions import require
from roundel.spark._job import Event, Job
from roundel.spark._task import Task

Result = TypeVar("Result")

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
    job = Job(server.events, streams, prefix_output_with_timestamp)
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
        self.events: queue.SimpleQueue[Event] = queue.SimpleQueue()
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
