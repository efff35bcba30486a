"""Starts a real job and runs a test's functions on its ranks. Run as a program, it is one rank."""

import contextlib
import ctypes
import os
import pickle
import re
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from multiprocessing.connection import Connection, wait
from pathlib import Path

import cloudpickle
import pytest

ROOT = Path(__file__).parents[2]
TRANSPORTS = ["shm", "mpi", "tcp"]
HANG_TIMEOUT = float(os.environ.get("TEST_HANG_TIMEOUT", "180"))
"""Seconds after which a test counts as hung. No test is meant to come near it."""
GUARD_WARNING = r"step \d+: "
"""How the warnings of the guards begin. A test fails if it gets one that it does not expect."""


class _Kept(dict):
    def __reduce__(self):
        return "kept"  # By name, so that each rank sees its own.


kept = _Kept()
"""In a rank: what one function leaves for a later one."""


def environment(**variables):
    """This one's, without any Roundel or Horovod setting, and with this Python's programs first."""
    clean = {k: v for k, v in os.environ.items() if not k.startswith(("ROUNDEL_", "HOROVOD_"))}
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    return clean | {"PATH": path} | {name: str(value) for name, value in variables.items()}


def run(*command, check=True, **options):
    options.setdefault("env", environment())
    command = [str(word) for word in command]
    done = subprocess.run(command, capture_output=True, text=True, timeout=HANG_TIMEOUT, **options)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    assert not re.search(f"RuntimeWarning: {GUARD_WARNING}", done.stderr), done.stderr
    return done


def deliver(handle):
    """In a rank: returns once the request of `handle` is in a vote or at the coordinator."""
    import roundel.numpy as hvd

    hvd.poll(handle)  # It may have been gathering with its burst.
    hvd.store.set("delivered", 1)  # This follows it on the same link.


def raised(kind, function, *arguments, match=None, **keywords):
    """Returns the exception that the call must raise."""
    with pytest.raises(kind, match=match) as caught:
        function(*arguments, **keywords)
    return caught.value


@contextlib.contextmanager
def guard_warnings():
    """Yields a list, which has the guards' warnings once the block has ended."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", GUARD_WARNING)
        yield messages
    messages += filter(re.compile(GUARD_WARNING).match, (str(each.message) for each in caught))


def limit_memory(spare_bytes):
    """In a rank: makes allocations fail once the process has grown by this much."""
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    limit = pages * resource.getpagesize() + spare_bytes
    resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))


def wait_until(condition, seconds=HANG_TIMEOUT):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.01)


def state_of(pid):
    """The kernel's letter for it; None if it has ended."""
    try:
        state = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if state == "Z" else state


# conda-forge's Python is built without these two.
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434


def _system_call(*arguments):
    result = ctypes.CDLL(None, use_errno=True).syscall(*arguments)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


class Job:
    """Each function runs with Roundel initialised, unless `init` is false or it has shut down."""

    def __init__(self, size, transport="shm", *, init=True, launcher=None, **variables):
        self.size = size
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        self._connections = {}
        self._handles = {}
        self.pids = {}
        launcher = launcher or ["roundelrun"]
        address = f"{self._folder.name}/socket"
        with socket.create_server(address, family=socket.AF_UNIX) as server:
            with self._log.open("w") as log:
                self.launcher = subprocess.Popen(
                    [*launcher, "-np", str(size), sys.executable, __file__, address],
                    env=environment(ROUNDEL_CPU_OPERATIONS=transport, **variables),
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                )
            try:
                self._accept_ranks(server)
                if init:
                    self.run(_init)
            except BaseException:
                self.close()
                raise

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        self.close()
        if kind is not None:
            print(self.output)

    def start(self, function, *arguments, ranks=None):
        module = sys.modules[function.__module__]
        if module.__name__ != __name__:
            cloudpickle.register_pickle_by_value(module)
        for rank in self._chosen(ranks):
            self._connections[rank].send_bytes(cloudpickle.dumps((function, arguments)))

    def results(self, ranks=None):
        """What the ranks return. Raises for the first that fails."""
        return [self._result(rank) for rank in self._chosen(ranks)]

    def run(self, function, *arguments, ranks=None):
        self.start(function, *arguments, ranks=ranks)
        pending = {self._connections[rank]: rank for rank in self._chosen(ranks)}
        results = {}
        # In the order in which they end, since one's failure may leave the others waiting.
        while pending:
            ready = wait(list(pending), HANG_TIMEOUT)
            assert ready, f"ranks {sorted(pending.values())} hang"
            for rank in map(pending.pop, ready):
                results[rank] = self._result(rank)
        return [results[rank] for rank in self._chosen(ranks)]

    def signal(self, rank, number):
        _system_call(_PIDFD_SEND_SIGNAL, self._handles[rank], number, None, 0)
        if number == signal.SIGSTOP:
            wait_until(lambda: state_of(self.pids[rank]) == "T")

    def dismiss(self):
        """Lets the ranks return from their programs."""
        for connection in self._connections.values():
            connection.close()

    def finish(self):
        """Dismisses the ranks, and returns the launcher's exit status."""
        self.dismiss()
        return self.launcher.wait(HANG_TIMEOUT)

    @property
    def output(self):
        return self._log.read_text() if self._log.exists() else self._last_output

    def close(self):
        for rank in list(self._handles):
            with contextlib.suppress(ProcessLookupError):
                self.signal(rank, signal.SIGKILL)
            os.close(self._handles.pop(rank))
        self.launcher.terminate()
        self.finish()
        self._last_output = self.output
        self._folder.cleanup()

    def _accept_ranks(self, server):
        server.settimeout(0.1)
        while len(self.pids) < self.size:
            assert self.launcher.poll() is None, self.output
            with contextlib.suppress(socket.timeout):
                client = server.accept()[0]
                # The kernel's word, since a rank on a test's host numbers processes its own way.
                credentials = client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 4)
                pid = int.from_bytes(credentials, sys.byteorder)
                connection = Connection(client.detach())
                rank = connection.recv()
                self._connections[rank], self.pids[rank] = connection, pid
                self._handles[rank] = _system_call(_PIDFD_OPEN, pid, 0)

    def _chosen(self, ranks):
        return range(self.size) if ranks is None else ranks

    def _result(self, rank):
        assert self._connections[rank].poll(HANG_TIMEOUT), f"rank {rank} hangs"
        failure, value = self._connections[rank].recv()
        assert failure is None, f"on rank {rank}:\n{failure}"
        return value


def _init():
    import roundel.numpy as hvd

    hvd.init()


def _serve(address):
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(address)
        connection = Connection(client.detach())
    rank = os.environ.get("ROUNDEL_RANK") or os.environ["OMPI_COMM_WORLD_RANK"]
    connection.send(int(rank))
    warnings.filterwarnings("error", GUARD_WARNING)
    while True:
        try:
            function, arguments = pickle.loads(connection.recv_bytes())
        except (EOFError, ConnectionError):
            return
        try:
            outcome = (None, function(*arguments))
        except SystemExit:
            raise
        except BaseException:  # noqa: BLE001 - pytest's own failures are no Exceptions.
            outcome = (traceback.format_exc(), None)
        connection.send(outcome)


if __name__ == "__main__":
    _serve(sys.argv[1])
