"""Benchmarks that time single collectives on Roundel and on the other libraries."""

import argparse
import contextlib
import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator

import cases
import plot
import setups
from setups import (
    GLOO,
    HOROVOD,
    MPIRUN,
    ROUNDEL,
    Command,
    Results,
    Runs,
    execute,
    print_table,
)

PLAIN_MPI, NONBLOCKING_MPI, MEMCPY = "`MPI_Allreduce`", "`MPI_Iallreduce`", "`memcpy`"
NATIVE_CALLS = (
    *("allreduce", PLAIN_MPI, NONBLOCKING_MPI, MEMCPY),
    *("allgather", "`MPI_Allgather`"),
    *("broadcast", "`MPI_Bcast`"),
    *("alltoall", "`MPI_Alltoall`"),
    *("reducescatter", "`MPI_Reduce_scatter_block`"),
)
LABELS = [*(case.label for case in cases.REDUCTIONS), cases.OBJECT]
SPEED_UPS = ["Speed-up", "Speed-up in Roundel's worst run"]


def speed_ups(peer: float, ours: list[float]) -> list[str]:
    return [f"**{peer / min(ours):.1f}x**", f"{peer / max(ours):.1f}x"]


def values(runs: Runs, library: str, label: str) -> list[float]:
    return [run[label] for run in runs[library] if label in run]


def best_peer(runs: Runs, label: str) -> float:
    return min(values(runs, HOROVOD, label) + values(runs, GLOO, label))


def microseconds(times: list[float]) -> str:
    return f"{min(times) * 1e6:,.{1 if min(times) < 1e-5 else 0}f}" if times else ""


def measure_native(
    command: Command, chosen: tuple[cases.Case, ...], variables: dict[str, str] | None = None
) -> dict[str, Results]:
    """Runs native.cc with each case's tensors as one buffer. Returns the results by call."""
    lines = execute([*command, *(str(sum(case.counts)) for case in chosen)], variables).splitlines()
    results: dict[str, Results] = defaultdict(dict)
    for case, line in zip(chosen, lines, strict=True):
        for call, seconds in zip(NATIVE_CALLS, line.rpartition(":")[2].split(), strict=False):
            results[call][case.label] = float(seconds)
    return results


def _native_on_one_host(args: argparse.Namespace) -> Command:
    return [*MPIRUN, "-np", str(args.ranks), args.programs / "native_benchmark"]


def collectives(args: argparse.Namespace) -> None:
    chosen = setups.on_one_host(args.ranks, args.horovod)
    runs: Runs = defaultdict(list)
    for _ in range(args.runs):
        for each in chosen:
            runs[each.library].append(each.measure("worker.py", "--all-sizes", each.module))
        from_c = measure_native(_native_on_one_host(args), cases.ALL_SIZES)
        for library in (PLAIN_MPI, MEMCPY):
            runs[library].append(from_c[library])

    rows = []
    for label in LABELS:
        ratios = speed_ups(best_peer(runs, label), values(runs, ROUNDEL, label))
        rows.append([label, *ratios, *(microseconds(values(runs, r, label)) for r in runs)])
    print_table(["Case", *SPEED_UPS, *runs], rows)

    idle = {each.library: values(runs, each.library, cases.IDLE) for each in chosen}
    spans = [f"{min(shares):.2%} to {max(shares):.2%}" for shares in idle.values()]
    print_table(["Share of one core", *idle], [[cases.IDLE, *spans]])

    singles = [case for case in cases.ALL_SIZES if len(case.counts) == 1]
    curves = {
        library.strip("`"): {
            case.counts[0] * cases.FLOAT_BYTES: min(values(runs, library, case.label))
            for case in singles
        }
        for library in (ROUNDEL, HOROVOD, GLOO, PLAIN_MPI)
    }
    plot.draw(curves, f"A float32 sum over {args.ranks} ranks on one host", args.plot)


def native(args: argparse.Namespace) -> None:
    singles = tuple(case for case in cases.REDUCTIONS if len(case.counts) == 1)
    runs: Runs = defaultdict(list)
    for _ in range(args.runs):
        for call, results in measure_native(_native_on_one_host(args), singles).items():
            runs[call].append(results)
    labels = [case.label for case in singles]
    rows = [[call, *(microseconds(values(runs, call, each)) for each in labels)] for call in runs]
    print_table(["Call", *labels], rows)


@contextlib.contextmanager
def _busy_cores() -> Iterator[None]:
    """Keeps every core busy with a process, which exits when its standard input closes."""
    program = """import os, select, sys
os.sched_setaffinity(0, {int(sys.argv[1])})
while not select.select([0], [], [], 0)[0]: sum(range(1_000_000))"""
    with contextlib.ExitStack() as held:
        for core in os.sched_getaffinity(0):
            command = [sys.executable, "-c", program, str(core)]
            held.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE))
        yield


def crowded(args: argparse.Namespace) -> None:
    columns = {}
    for ranks, is_busy in ((4, False), (8, False), (2, True)):
        chosen = setups.with_peers(ranks, args.horovod) * args.runs
        with _busy_cores() if is_busy else contextlib.nullcontext():
            runs = setups.measure_all(chosen, "worker.py", peers_may_fail=True)
        columns[f"{ranks} ranks{', all cores busy' if is_busy else ''}"] = runs

    def cell(runs: Runs, label: str) -> str:
        times = [microseconds(values(runs, each, label)) or "failed" for each in runs]
        ratio = best_peer(runs, label) / min(values(runs, ROUNDEL, label))
        return f"**{ratio:.1f}x** ({' / '.join(times)})"

    rows = [[label, *(cell(runs, label) for runs in columns.values())] for label in LABELS]
    print_table(["Case", *columns], rows)
