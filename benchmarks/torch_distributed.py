"""The benchmark of the torch.distributed back end against Gloo, on one host and on two."""

import argparse
import statistics

import cases
import network
import setups
import speed
from setups import GLOO, ROUNDEL, Results, Runs, Setup, print_table

ONE_HOST = "One host"
TWO_HOSTS = {"Two hosts, TCP": "--gloo", "Two hosts, MPI": "--mpi"}


def _times(runs: list[Results], library: str, label: str) -> list[float]:
    return [run[f"{library} {label}"] for run in runs]


def _print_calls(runs: list[Results]) -> None:
    rows = []
    for label in speed.LABELS:
        ours, gloo = (_times(runs, library, label) for library in ("roundel", "gloo"))
        rows.append(
            [label, *speed.speed_ups(min(gloo), ours), *map(speed.microseconds, (ours, gloo))]
        )
    print_table(["Case", *speed.SPEED_UPS, ROUNDEL, GLOO], rows)


def _print_many_tensors(places: Runs) -> None:
    label = cases.MANY_TENSORS.label
    rows = []
    for place, runs in places.items():
        libraries = "roundel", cases.ROUNDEL_TORCH, "gloo", cases.ALONE
        times = [_times(runs, each, label) for each in libraries]
        ratio = min(times[0]) / min(times[1])
        rows.append([place, f"**{ratio:.1f}x**", *map(speed.microseconds, times)])
    header = ["Roundel's back end", "`roundel.torch`", GLOO, "PyTorch alone"]
    print_table([label, "The back end's time, relative to `roundel.torch`", *header], rows)


def _print_steps(places: Runs) -> None:
    rows = []
    for wrapper in (cases.DDP, cases.FSDP):
        for place, runs in places.items():
            alone = f"{cases.ALONE} {wrapper}"
            ours, gloo = (
                statistics.median(run[f"{library} {wrapper}"] - run[alone] for run in runs)
                for library in ("roundel", "gloo")
            )
            compute = statistics.median(run[alone] for run in runs)
            times = [f"{compute * 1e3:.1f}", f"{ours * 1e3:+.1f}", f"{gloo * 1e3:+.1f}"]
            rows.append([f"{wrapper}. {place}", f"**{ours / gloo:.2f}**", *times])
    header = ["Step", "Roundel's overhead, relative to Gloo's", "Without communication"]
    print_table([*header, ROUNDEL, GLOO], rows)


def distributed(args: argparse.Namespace) -> None:
    local = Setup(ROUNDEL, ["roundelrun", "-np", str(args.ranks)], setups.LOOPBACK)
    places = {ONE_HOST: [local.measure("backends.py", "--all-calls") for _ in range(args.runs)]}
    _print_calls(places[ONE_HOST])
    with network.new_cluster(2) as cluster:
        for place, transport in TWO_HOSTS.items():
            launcher = setups.roundelrun_on(cluster, 2, 1, transport)
            remote = Setup(ROUNDEL, launcher, {"GLOO_SOCKET_IFNAME": setups.LINK})
            places[place] = [remote.measure("backends.py") for _ in range(args.runs)]
    _print_many_tensors(places)
    _print_steps(places)
