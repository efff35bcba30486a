"""How to launch each library under test, on one host and on two, and print the results."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from cluster import SSH_PORT, Cluster

HERE = Path(__file__).parent
ROUNDEL, HOROVOD, GLOO = "Roundel", "Horovod", "Gloo"
ROUNDEL_MPI, ROUNDEL_TCP = "Roundel over MPI", "Roundel over TCP"
STRATEGY = "`MultiWorkerMirroredStrategy`"
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe"]
LINK = "ib0"
"""The network interface that every library uses between two hosts."""
SUM = """import sys, numpy as np, roundel.numpy as hvd
hvd.init()
assert (hvd.allreduce_(np.ones(int(sys.argv[1]), np.float32), op=hvd.Sum) == hvd.size()).all()"""
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}
TIMEOUT_SECONDS = 240
"""A run that takes longer than this counts as hung."""

Results = dict[str, float]
Runs = dict[str, list[Results]]
"""The results of each run, by library."""
Command = Sequence[str | Path]


class RunFailed(SystemExit):
    pass


def execute(command: Command, variables: dict[str, str] | None = None) -> str:
    print("running", *command, file=sys.stderr)
    environment = os.environ | (variables or {}) | {"OMP_NUM_THREADS": "1"}
    command = ["timeout", "--kill-after=10", str(TIMEOUT_SECONDS), *command]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise RunFailed(f"{done.stdout}{done.stderr}that failed with status {done.returncode}")
    return done.stdout


def print_table(header: list[str], rows: list[list[str]]) -> None:
    """Prints the Markdown that the manual uses."""
    for row in [header, ["---", *["--:"] * (len(header) - 1)], *rows]:
        print("| " + " | ".join(row) + " |")
    print(flush=True)


@dataclass(frozen=True)
class Setup:
    """One way to launch a library's ranks. A program and its arguments follow `launcher`."""

    library: str
    launcher: Command
    variables: dict[str, str] = field(default_factory=dict)
    python: str | Path = sys.executable

    def measure(self, script: str, *arguments: str, may_fail: bool = False) -> Results:
        """Runs `script`. Returns the worst rank's value for each case that all ranks finished."""
        with tempfile.TemporaryDirectory() as folder:
            try:
                program: Command = [self.python, HERE / script, *arguments, folder]
                execute([*self.launcher, *program], self.variables)
            except RunFailed as failure:
                if not may_fail:
                    raise
                print(str(failure)[-500:], file=sys.stderr)
            ranks = [json.loads(file.read_text() or "{}") for file in Path(folder).iterdir()]
        labels: Results = min(ranks, key=len, default={})
        return {label: max(rank[label] for rank in ranks) for label in labels}

    @property
    def module(self) -> str:
        """The library's name as the worker scripts take it."""
        return self.library.split()[0].lower()


def measure_all(chosen: Iterable[Setup], script: str, peers_may_fail: bool = False) -> Runs:
    runs: Runs = defaultdict(list)
    for each in chosen:
        may_fail = peers_may_fail and each.library != ROUNDEL
        runs[each.library].append(each.measure(script, each.module, may_fail=may_fail))
    return runs


def _horovod_setups(environment: Path, launchers: Sequence[Command]) -> list[Setup]:
    path = {"PATH": f"{environment / 'bin'}:{os.environ['PATH']}"}
    return [
        Setup(HOROVOD, launcher, path | cycle, environment / "bin/python")
        for cycle in ({}, {"HOROVOD_CYCLE_TIME": "0.1"})
        for launcher in launchers
    ]


def on_one_host(ranks: int, horovod: Path) -> list[Setup]:
    count = str(ranks)
    torchrun = ["torchrun", "--master-addr", "127.0.0.1", "--nproc-per-node", count, "--no-python"]
    mpich: Command = [horovod / "bin/mpirun", "-np", count]
    return [
        Setup(ROUNDEL, ["roundelrun", "-np", count]),
        Setup(ROUNDEL_MPI, ["roundelrun", "-np", count], {"ROUNDEL_CPU_OPERATIONS": "mpi"}),
        Setup(GLOO, torchrun, LOOPBACK),
        *_horovod_setups(horovod, [mpich, [*mpich, "-bind-to", "core"]]),
    ]


def with_peers(ranks: int, horovod: Path) -> list[Setup]:
    return [each for each in on_one_host(ranks, horovod) if each.library != ROUNDEL_MPI]


def free_ports(count: int) -> str:
    with contextlib.ExitStack() as held:
        servers = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return " ".join(str(server.getsockname()[1]) for server in servers)


def on_tensorflow(ranks: int, horovod: Path) -> list[Setup]:
    chosen = [each for each in with_peers(ranks, horovod) if each.library != GLOO]
    return [*chosen, Setup(STRATEGY, chosen[0].launcher, {"WORKER_PORTS": free_ports(ranks)})]


def roundelrun_on(cluster: Cluster, hosts: int, slots: int, transport: str) -> list[str]:
    listed = ",".join(f"{name}:{slots}" for name in cluster.names[:hosts])
    flags = ["-np", str(hosts * slots), "-H", listed, "--network-interfaces", LINK, transport]
    return [*cluster.roundelrun(), *flags]


def use_installation(prefix: Path) -> dict[str, str]:
    """Returns the variables that make a job use the Open MPI that is installed there."""
    first, _, rest = os.environ["PATH"].partition(":")
    return {"PATH": f"{first}:{prefix}/bin:{rest}"}


def on_two_hosts(cluster: Cluster, horovod: Path, open_mpi_5: Path) -> list[Setup]:
    ssh = cluster.folder / "ssh"
    options = f"-p {SSH_PORT} -i {cluster.folder}/key -o StrictHostKeyChecking=no"
    ssh.write_text(f'#!/bin/sh\nexec ssh {options} "$@"\n')
    ssh.chmod(0o755)
    mpich: Command = [*cluster.on("node1"), horovod / "bin/mpirun", "-launcher-exec", ssh]
    mpich = [*mpich, "-iface", LINK, "-hosts", "10.2.0.1,10.2.0.2", "-np", "2"]
    # Force TCP, because UCX would detect a single machine and try shared memory.
    mpich = [*mpich, "-genv", "UCX_TLS", "tcp,self", "-genv", "UCX_NET_DEVICES", LINK]
    # The two hosts share their cores, so rank n is bound to core n.
    bound = ["sh", "-c", 'exec taskset -c "$PMI_RANK" "$@"', "sh"]

    over_mpi, over_tcp = (roundelrun_on(cluster, 2, 1, flag) for flag in ("--mpi", "--gloo"))
    return [
        Setup(ROUNDEL_MPI, over_mpi),
        Setup(f"{ROUNDEL_MPI} 5", over_mpi, use_installation(open_mpi_5)),
        Setup(ROUNDEL_TCP, over_tcp),
        Setup(GLOO, over_tcp, {"GLOO_SOCKET_IFNAME": LINK}),
        *_horovod_setups(horovod, [mpich, [*mpich, *bound]]),
    ]
