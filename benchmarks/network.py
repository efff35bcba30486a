"""Benchmarks between hosts, which are network namespaces of this machine."""

import argparse
import sys
from collections import defaultdict

import cases
import setups
import speed
from cluster import Cluster, unavailable_reason
from setups import ROUNDEL_MPI, ROUNDEL_TCP, Command, Runs, Setup, execute, print_table

BARE_LINK = "Bare TCP"
MPI_4, MPI_5 = "Open MPI 4", "Open MPI 5"
TRANSPORTS = {ROUNDEL_MPI: "--mpi", ROUNDEL_TCP: "--gloo"}


def new_cluster(count: int) -> Cluster:
    if reason := unavailable_reason():
        raise SystemExit(reason)
    return Cluster(count)


def _time_bare_link(args: argparse.Namespace, cluster: Cluster, sizes: list[int]) -> list[float]:
    program = [args.programs / "link_benchmark", "10.2.0.1:4000", *map(str, sizes)]
    lines = execute([*setups.roundelrun_on(cluster, 2, 1, "--gloo"), *program]).splitlines()
    return [float(line.rpartition(":")[2]) for line in lines]


def _print_times(runs: Runs) -> None:
    def times(label: str, libraries: list[str]) -> list[str]:
        return [speed.microseconds(speed.values(runs, each, label)) for each in libraries]

    from_python = [each for each in runs if speed.values(runs, each, cases.OBJECT)]
    rows = []
    for label in speed.LABELS:
        peer = speed.best_peer(runs, label)
        ratios = [f"**{peer / min(speed.values(runs, t, label)):.1f}x**" for t in TRANSPORTS]
        rows.append([label, *ratios, *times(label, from_python)])
    print_table(["Case", "Speed-up with MPI", "Speed-up with TCP", *from_python], rows)
    from_c = [each for each in runs if each not in from_python]
    rows = [[case.label, *times(case.label, from_c)] for case in cases.REDUCTIONS]
    print_table(["Case", *from_c], rows)


def _print_bytes_sent(cluster: Cluster) -> None:
    min_bytes = 64 * cases.MIB
    cells = []
    for transport in TRANSPORTS.values():
        program = [sys.executable, "-c", setups.SUM, str(min_bytes // cases.FLOAT_BYTES)]
        before = [cluster.bytes_sent(host, setups.LINK) for host in cluster.names]
        execute([*setups.roundelrun_on(cluster, 2, 2, transport), *program])
        after = [cluster.bytes_sent(host, setups.LINK) for host in cluster.names]
        cells.append(f"{(sum(after) - sum(before)) / (2 * min_bytes):.3f}")
    header = ["Allreduce", "Over MPI", "Over TCP"]
    print_table(header, [["64 MiB on 2 hosts with 2 ranks each", *cells]])


def hosts(args: argparse.Namespace) -> None:
    labels = [case.label for case in cases.REDUCTIONS]
    sizes = [sum(case.counts) * cases.FLOAT_BYTES for case in cases.REDUCTIONS]
    runs: Runs = defaultdict(list)
    with new_cluster(2) as cluster:
        chosen = setups.on_two_hosts(cluster, args.horovod, args.open_mpi_5)
        launcher = setups.roundelrun_on(cluster, 2, 1, "--mpi")
        native = args.programs / "native_benchmark"
        versions: dict[str, tuple[Command, dict[str, str]]] = {
            MPI_4: ([*launcher, native], {}),
            MPI_5: (
                [*launcher, "env", f"LD_LIBRARY_PATH={args.open_mpi_5}/lib", native],
                setups.use_installation(args.open_mpi_5),
            ),
        }
        for _ in range(args.runs):
            for each in chosen:
                runs[each.library].append(each.measure("worker.py", each.module))
            for version, (command, variables) in versions.items():
                results = speed.measure_native(command, cases.REDUCTIONS, variables)
                for call in (speed.PLAIN_MPI, speed.NONBLOCKING_MPI):
                    runs[f"{call}, {version}"].append(results[call])
            seconds = _time_bare_link(args, cluster, sizes)
            runs[BARE_LINK].append(dict(zip(labels, seconds, strict=True)))

        _print_times(runs)
        _print_bytes_sent(cluster)


def shaped(args: argparse.Namespace) -> None:
    count = 4
    # The fewest bytes that some host must send, relative to the tensor.
    share = (count - 1) / count
    least = {"allreduce": 2 * share, "broadcast": 1, "reducescatter": share}
    with new_cluster(count) as cluster:
        for host in cluster.names:
            cluster.limit_rate(host, setups.LINK, "1gbit")
        (bare,) = _time_bare_link(args, cluster, [cases.SHAPED_BYTES])
        chosen = [
            Setup(name, setups.roundelrun_on(cluster, count, 1, flag))
            for name, flag in TRANSPORTS.items()
        ]
        runs = [[each.measure("shaped_worker.py") for _ in range(args.runs)] for each in chosen]
    rows = []
    for call, factor in least.items():
        best = [min(run[call] for run in each) for each in runs]
        cells = [f"**{factor * bare / seconds:.0%}** ({seconds * 1e3:,.0f} ms)" for seconds in best]
        rows.append([call, f"{factor * bare * 1e3:,.0f}", *cells])
    print_table(["64 MiB on 4 hosts", "The link allows, ms", *TRANSPORTS], rows)
