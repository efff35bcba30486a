"""Roundel alone: the cost of more tensors, more ranks, the timeline and the guards."""

import argparse
import statistics

import cases
import setups
from setups import Results, execute, print_table

CLUSTERS = ((8, 8), (64, 8), (512, 8), (2048, 8))
"""The number of hosts and the ranks per host of each simulated cluster."""
INIT_RANKS = (128, 512, 2048)


def _measure(args: argparse.Namespace, what: str) -> list[Results]:
    roundel = setups.on_one_host(args.ranks, args.horovod)[0]
    return [roundel.measure("scaling_worker.py", what) for _ in range(args.runs)]


def tensors(args: argparse.Namespace) -> None:
    runs = _measure(args, "tensors")
    few, many = (min(run[str(count)] for run in runs) for count in cases.IN_FLIGHT)
    counts = [f"{count:,}" for count in cases.IN_FLIGHT]
    header = ["Tensors of 1 KiB in flight", *counts, "Ratio of the times"]
    times = [f"{few * 1e3:.1f}", f"{many * 1e3:.1f}"]
    print_table(header, [["Median time, ms", *times, f"**{many / few:.1f}x**"]])


def timeline(args: argparse.Namespace) -> None:
    runs = _measure(args, "timeline")
    off, on = (statistics.median(run[state] for run in runs) for state in ("off", "on"))
    row = [f"{off * 1e3:.2f}", f"{on * 1e3:.2f}", f"**{on / off - 1:+.1%}**"]
    header = ["Model", "Step without a timeline, ms", "Step with a timeline, ms", "Change"]
    print_table(header, [["ResNet-50", *row]])


def guards(args: argparse.Namespace) -> None:
    runs = _measure(args, "guards")
    cost = statistics.median(run["warn"] - run["off"] for run in runs)
    rows = []
    for size in cases.GUARDED_BATCHES:
        step = min(run[str(size)] for run in runs)
        rows.append(
            [str(size), f"{step * 1e3:,.0f}", f"{cost * 1e3:.1f}", f"**{cost / step:.2%}**"]
        )
    print_table(["Images for each rank", "Step, ms", "Both guards, ms", "Share of the step"], rows)


def coordinator(args: argparse.Namespace) -> None:
    def cells(line: str) -> list[str]:
        messages, size, seconds = map(float, line.split())
        return [f"{messages:,.0f}", f"{size / cases.KIB:,.0f}", f"{seconds * 1e3:,.2f}"]

    rows = []
    for hosts, each in CLUSTERS:
        numbers = map(str, (hosts, each, *cases.resnet50_gradients()))
        voted, relayed = execute([args.programs / "scale_benchmark", *numbers]).splitlines()
        rows.append([f"{hosts * each:,} ranks on {hosts} hosts", *cells(voted), *cells(relayed)])
    columns = ["Messages {} votes", "KiB {} votes", "Time {} votes, ms"]
    header = [column.format(word) for word in ("with", "without") for column in columns]
    print_table(["Simulated job", *header], rows)


def init(args: argparse.Namespace) -> None:
    rows = []
    for ranks in INIT_RANKS:
        command = [args.programs / "bootstrap_benchmark", str(ranks)]
        runs = [tuple(map(float, execute(command).split())) for _ in range(args.runs)]
        size, seconds = min(runs, key=lambda run: run[1])
        cells = [size / cases.KIB, size / ranks, seconds * 1e3, seconds * 1e6 / ranks]
        rows.append([f"{ranks:,}", *(f"{cell:,.0f}" for cell in cells)])
    header = ["KiB sent", "Bytes for each rank", "Processor time, ms", "µs for each rank"]
    print_table(["Simulated ranks", *header], rows)
