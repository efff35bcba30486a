"""Compares Roundel with Horovod, Gloo, DeepSpeed, MPI and memcpy, and prints Markdown tables."""

import argparse
import statistics
import sys
import time
from pathlib import Path

import cases
import network
import recovery
import scaling
import setups
import shared_memory
import speed
import torch_distributed
from setups import GLOO, HOROVOD, MPIRUN, ROUNDEL, Command, Setup, execute, print_table


def compute_and_overhead(runs: setups.Runs, library: str, label: str) -> tuple[float, float]:
    alone = f"{label} {cases.ALONE}"
    if library == HOROVOD:
        # Horovod's thread also spins during the baseline steps, so use a separate baseline run.
        compute = min(run[alone] for run in runs[cases.ALONE])
        return compute, min(run[label] for run in runs[library]) - compute
    compute = statistics.median(run[alone] for run in runs[library])
    return compute, statistics.median(run[label] - run[alone] for run in runs[library])


def training(args: argparse.Namespace) -> None:
    libraries = (ROUNDEL, GLOO, HOROVOD)
    chosen = setups.with_peers(args.ranks, args.horovod)
    baseline = Setup(cases.ALONE, chosen[0].launcher, setups.LOOPBACK, chosen[-1].python)
    runs = setups.measure_all([*chosen, baseline] * args.runs, "steps.py")

    rows = []
    for label in cases.MODELS:
        times = [compute_and_overhead(runs, library, label) for library in libraries]
        ratio = times[0][1] / min(overhead for _, overhead in times[1:])
        cells = [f"{compute * 1e3:.1f} {overhead * 1e3:+.1f}" for compute, overhead in times]
        rows.append([label, f"**{ratio:.2f}**", *cells])
    header = ["Model", "Roundel's overhead, relative to the competitor with less overhead"]
    print_table([*header, *libraries], rows)


def tensorflow(args: argparse.Namespace) -> None:
    chosen = (e for _ in range(args.runs) for e in setups.on_tensorflow(args.ranks, args.horovod))
    runs = setups.measure_all(chosen, "graphs.py")
    # Both rows are compared with the best time of any peer in either form.
    peer = min(min(run.values()) for library in runs.keys() - {ROUNDEL} for run in runs[library])
    rows = []
    for label in (cases.ONE_BY_ONE, cases.GROUPED):
        best = {library: min(run[label] for run in runs[library]) for library in runs}
        times = [f"{seconds * 1e3:.0f}" for seconds in best.values()]
        rows.append([label, f"**{peer / best[ROUNDEL]:.1f}x**", *times])
    print_table(["Case", "Speed-up", *runs], rows)


def keras(args: argparse.Namespace) -> None:
    chosen = [each for each in setups.with_peers(args.ranks, args.horovod) if each.library != GLOO]
    baseline = Setup(cases.ALONE, chosen[0].launcher, python=chosen[-1].python)
    runs = setups.measure_all([*chosen, baseline] * args.runs, "keras_steps.py")

    def cell(library: str, label: str) -> str:
        if label not in runs[library][0]:
            return "not supported"
        compute, overhead = compute_and_overhead(runs, library, label)
        return f"{compute * 1e3:.1f} {overhead * 1e3:+.1f}"

    labels = [label for label in runs[ROUNDEL][0] if not label.endswith(cases.ALONE)]
    rows = [[label, cell(ROUNDEL, label), cell(HOROVOD, label)] for label in labels]
    print_table(["Model", ROUNDEL, HOROVOD], rows)


def memory(args: argparse.Namespace) -> None:
    chosen = setups.on_one_host(args.ranks, args.horovod)[:2]
    results = [setup.measure("memory.py") for setup in chosen]
    rows = [
        [label, *(f"{each[label] / cases.MIB:.1f}" for each in results)] for label in results[0]
    ]
    print_table(["Case", *(each.library for each in chosen)], rows)


def start(args: argparse.Namespace) -> None:
    def seconds(command: Command) -> float:
        began = time.perf_counter()
        execute(command)
        return time.perf_counter() - began

    program = ["-np", "32", sys.executable, "-c", setups.SUM, "1"]
    launchers = (["roundelrun"], MPIRUN)
    best = [min(seconds([*each, *program]) for _ in range(args.runs)) for each in launchers]
    row = ["32 ranks start Python, reduce and exit", *(f"{each:.1f}" for each in best)]
    print_table(["Case", "`roundelrun`, s", "`mpirun`, s"], [row])


def main() -> None:
    every_part = (
        *(speed.collectives, shared_memory.peers, speed.native, speed.crowded),
        *(network.hosts, network.shaped),
        *(training, torch_distributed.distributed, tensorflow, keras, memory, start),
        *(recovery.elastic, recovery.commits),
        *(scaling.tensors, scaling.coordinator, scaling.init, scaling.timeline, scaling.guards),
    )
    parts = {part.__name__: part for part in every_part}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"default: {' '.join(parts)}")
    parser.add_argument("--horovod", type=Path, required=True, help="Horovod's conda environment")
    parser.add_argument("--open-mpi-5", type=Path, required=True, help="its conda environment")
    parser.add_argument("--intel-mpi", type=Path, required=True, help="its installation prefix")
    parser.add_argument("--torchft", type=Path, required=True, help="folder with that package")
    parser.add_argument("--programs", type=Path, required=True, help="folder of the C++ programs")
    parser.add_argument("--plot", type=Path, default="build/performance.svg", help="output file")
    parser.add_argument("--ranks", type=int, default=2, help="ranks on one host")
    parser.add_argument("--runs", type=int, default=3, help="runs of each library and setting")
    args = parser.parse_args()
    if unknown := set(args.parts) - parts.keys():
        parser.error(f"there is no part called {unknown.pop()}")
    args.horovod, args.open_mpi_5 = args.horovod.resolve(), args.open_mpi_5.resolve()
    args.intel_mpi = args.intel_mpi.resolve()
    for name in args.parts or parts:
        parts[name](args)


if __name__ == "__main__":
    main()
