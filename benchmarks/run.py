"""Compares Roundel with Horovod, Gloo, plain MPI and memcpy, and prints Markdown tables."""

import argparse
import statistics
import sys
import time
from collections import defaultdict
from pathlib import Path

import cases
import recovery
import scaling
import setups
import speed
from setups import GLOO, HERE, HOROVOD, MPIRUN, ROUNDEL, SUM, Command, Results, Setup, execute
from tables import print_table


def elastic(args: argparse.Namespace) -> None:
    print_table(*recovery.table(args.runs))


def training(args: argparse.Namespace) -> None:
    libraries = (ROUNDEL, GLOO, HOROVOD)
    chosen = [c for c in setups.on_one_host(args.ranks, args.horovod) if c.library in libraries]
    runs: dict[str, list[Results]] = defaultdict(list)
    for _ in range(args.runs):
        for each in (*chosen, setups.without_library(args.ranks, chosen[-1].python)):
            runs[each.library].append(each.measure(HERE / "steps.py", each.module))

    def compute_and_overhead(library: str, label: str) -> tuple[float, float]:
        alone = f"{label} {cases.ALONE}"
        if library == HOROVOD:
            # Horovod's thread also spins during the baseline steps, so use a separate baseline run.
            compute = min(run[alone] for run in runs[cases.ALONE])
            return compute, min(run[label] for run in runs[library]) - compute
        compute = statistics.median(run[alone] for run in runs[library])
        return compute, statistics.median(run[label] - run[alone] for run in runs[library])

    rows = []
    for label in cases.MODELS:
        times = [compute_and_overhead(library, label) for library in libraries]
        ratio = times[0][1] / min(overhead for _, overhead in times[1:])
        cells = [f"{compute * 1e3:.1f} {overhead * 1e3:+.1f}" for compute, overhead in times]
        rows.append([label, f"**{ratio:.2f}**", *cells])
    header = ["A step, ms: the limit + the rest", "Share of the better peer's rest"]
    print_table([*header, *libraries], rows)


def distributed(args: argparse.Namespace) -> None:
    ranks = Setup(ROUNDEL, ["roundelrun", "-np", str(args.ranks)], {"GLOO_SOCKET_IFNAME": "lo"})
    runs: list[Results] = [{} for _ in range(args.runs)]
    for run in runs:
        for subject in ("roundel", "gloo", "training"):
            run |= ranks.measure(HERE / "backends.py", subject)
    rows = []
    for label in [*(case.label for case in cases.REDUCTIONS), cases.OBJECT, cases.DDP_STEP]:
        ours, gloo = ([run[f"{each} {label}"] for run in runs] for each in ("roundel", "gloo"))
        ratios = [f"**{min(gloo) / min(ours):.1f}x**", f"{min(gloo) / max(ours):.1f}x"]
        rows.append([label, *ratios, *(f"{min(each) * 1e6:,.0f}" for each in (ours, gloo))])
    print_table(["`torch.distributed`, µs", "Ratio", "In Roundel's worst run", ROUNDEL, GLOO], rows)


def tensorflow(args: argparse.Namespace) -> None:
    runs: dict[str, list[Results]] = defaultdict(list)
    for _ in range(args.runs):
        for each in setups.on_tensorflow(args.ranks, args.horovod):
            runs[each.library].append(each.measure(HERE / "graphs.py", each.module))
    # Both rows are compared with the best time of any peer in either form.
    peer = min(min(run.values()) for library in runs.keys() - {ROUNDEL} for run in runs[library])
    rows = []
    for label in (cases.ONE_BY_ONE, cases.GROUPED):
        best = {library: min(run[label] for run in runs[library]) for library in runs}
        times = [f"{seconds * 1e3:.0f}" for seconds in best.values()]
        rows.append([label, f"**{peer / best[ROUNDEL]:.1f}x**", *times])
    print_table(["ResNet-50's gradients in a `tf.function`, ms", "Ratio", *runs], rows)


def memory(args: argparse.Namespace) -> None:
    chosen = setups.on_one_host(args.ranks, args.horovod)[:2]
    results = [setup.measure(HERE / "memory.py") for setup in chosen]
    rows = [
        [label, *(f"{each[label] / cases.MIB:.1f}" for each in results)] for label in results[0]
    ]
    print_table(["Rise in peak memory, MiB", *(each.library for each in chosen)], rows)


def start(args: argparse.Namespace) -> None:
    def seconds(command: Command) -> float:
        began = time.perf_counter()
        execute(command)
        return time.perf_counter() - began

    program = ["-np", "32", sys.executable, "-c", SUM, "1"]
    launchers = {"`roundelrun`": ["roundelrun"], "`mpirun`": MPIRUN}
    best = [
        min(seconds([*each, *program]) for _ in range(args.runs)) for each in launchers.values()
    ]
    row = ["32 ranks start Python, reduce and exit", *(f"{each:.1f}" for each in best)]
    print_table(["Seconds", *launchers], [row])


def main() -> None:
    every_part = (
        *(speed.collectives, speed.native, speed.crowded, speed.hosts),
        *(training, distributed, tensorflow, elastic, memory, start),
        *(scaling.tensors, scaling.coordinator, scaling.timeline),
    )
    parts = {part.__name__: part for part in every_part}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"default: {' '.join(parts)}")
    parser.add_argument("--horovod", type=Path, required=True, help="Horovod's conda environment")
    parser.add_argument("--programs", type=Path, required=True, help="folder of the C++ programs")
    parser.add_argument("--plot", type=Path, default="build/performance.svg", help="output file")
    parser.add_argument("--ranks", type=int, default=2, help="ranks on one host")
    parser.add_argument("--runs", type=int, default=3, help="runs of each library and setting")
    args = parser.parse_args()
    if unknown := set(args.parts) - parts.keys():
        parser.error(f"there is no part called {unknown.pop()}")
    args.horovod = args.horovod.resolve()
    for name in args.parts or parts:
        parts[name](args)


if __name__ == "__main__":
    main()
