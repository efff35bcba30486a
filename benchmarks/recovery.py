"""Kills rank 0 of a DDP job, and compares what that costs under Roundel, torchrun and torchft."""

import argparse
import contextlib
import functools
import math
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from setups import HERE, LOOPBACK, ROUNDEL, TIMEOUT_SECONDS, Command, RunFailed, Setup, print_table

RANKS = 3
WARM_UP_STEPS = 10
SECONDS_BEFORE, SECONDS_AFTER = 4, 14
SECONDS_BETWEEN_FAILURES = 60
ROUNDELRUN = ["roundelrun", "-np", str(RANKS)]
# The monitor interval is a tenth of torchrun's default.
TORCHRUN = [
    *("torchrun", "--master-addr=127.0.0.1", f"--nproc-per-node={RANKS}"),
    *("--max-restarts=1", "--monitor-interval=0.01", "--no-python"),
]

Job = contextlib.AbstractContextManager[Callable[[], object]]
"""Gives a function to call after the kill."""


class Step(NamedTuple):
    time: float
    pid: int
    rank: int
    number: int


class Cost(NamedTuple):
    to_next_step: float
    to_all_ranks: float
    useful_share: float


@contextlib.contextmanager
def running(command: Command, **variables: str) -> Iterator[None]:
    print("running", *command, file=sys.stderr)
    environment = os.environ | LOOPBACK | {"OMP_NUM_THREADS": "1"} | variables
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, env=environment, stdout=quiet, stderr=quiet) as process:
        try:
            yield
        finally:
            process.terminate()


def worker(library: str, folder: Path) -> Command:
    return [sys.executable, HERE / "recovery_worker.py", library, folder]


@contextlib.contextmanager
def launched(launcher: Command, library: str, folder: Path) -> Iterator[Callable[[], object]]:
    with running([*launcher, *worker(library, folder)]):
        yield lambda: None


@contextlib.contextmanager
def with_torchft(package: Path, folder: Path) -> Iterator[Callable[[], object]]:
    """torchft leaves restarts to a scheduler. Here the restart comes at once."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    # By default, its lighthouse takes 5 s to notice a failure.
    limits = ["--quorum_tick_ms=10", "--join_timeout_ms=100", "--heartbeat_timeout_ms=500"]
    path = {"PYTHONPATH": str(package)}
    with contextlib.ExitStack() as stack:

        def start(rank: int) -> None:
            variables = {"REPLICA": str(rank), "TORCHFT_LIGHTHOUSE": f"http://{address}"}
            stack.enter_context(running(worker("torchft", folder), **variables, **path))

        lighthouse: Command = [package / "bin/torchft_lighthouse", f"--bind={address}", *limits]
        stack.enter_context(running([*lighthouse, "--min_replicas=1"], **path))
        for rank in range(RANKS):
            start(rank)
        yield lambda: start(0)


def with_roundel(*flags: str) -> Callable[[Path], Job]:
    return functools.partial(launched, [*ROUNDELRUN, *flags], "roundel")


def read_steps(folder: Path) -> list[Step]:
    lines = map(str.split, (folder / "steps").read_text().splitlines())
    return [Step(float(at), *map(int, rest)) for at, *rest in lines]


def wait_for_training(folder: Path) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while True:
        ranks = [step.rank for step in read_steps(folder)]
        if all(ranks.count(rank) >= WARM_UP_STEPS for rank in range(RANKS)):
            return
        if time.monotonic() > deadline:
            raise RunFailed("the job has not begun to train")
        time.sleep(0.2)


def measure(job: Callable[[Path], Job]) -> Cost:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "steps").touch()
        with job(folder) as after_kill:
            wait_for_training(folder)
            time.sleep(SECONDS_BEFORE)
            victim = next(step.pid for step in read_steps(folder) if step.rank == 0)
            killed = time.monotonic()
            os.kill(victim, signal.SIGKILL)
            after_kill()
            time.sleep(SECONDS_AFTER)
            return cost_of(killed, read_steps(folder))


def cost_of(killed: float, steps: list[Step]) -> Cost:
    before = [step for step in steps if step.time <= killed]
    rate = sum(step.time > killed - SECONDS_BEFORE for step in before) / SECONDS_BEFORE
    # A step that was under way at the kill may still end, and so proves no recovery.
    reached = max(step.number for step in before)
    after = [step for step in steps if step.number > reached + 1]
    if len({step.rank for step in after}) < RANKS - 1:
        raise RunFailed("the job has not recovered")
    first_of_rank = {step.rank: step.time for step in reversed(after)}
    is_whole = len(first_of_rank) == RANKS
    useful = {(step.rank, step.number) for step in steps if step.number > reached}
    lost = SECONDS_AFTER - len(useful) / rate
    return Cost(
        after[0].time - killed,
        max(first_of_rank.values()) - killed if is_whole else math.nan,
        1 - lost / SECONDS_BETWEEN_FAILURES if is_whole else math.nan,
    )


def elastic(args: argparse.Namespace) -> None:
    jobs: dict[str, Callable[[Path], Job]] = {
        "`--respawn --spares 1`": with_roundel("--respawn=9", "--spares=1"),
        "`--respawn`": with_roundel("--respawn=9"),
        "`--min-np 2`": with_roundel("--min-np=2"),
        "torchft": functools.partial(with_torchft, args.torchft),
        "`torchrun`": functools.partial(launched, TORCHRUN, "torchrun"),
    }
    costs: dict[str, list[Cost]] = {name: [] for name in jobs}
    for _ in range(args.runs):
        for name, job in jobs.items():
            costs[name].append(measure(job))
    rows = []
    for name, runs in costs.items():
        first, whole, share = map(statistics.median, zip(*runs, strict=True))
        rest = ["Never", ""] if math.isnan(whole) else [f"{whole:.2f}", f"{share:.1%}"]
        rows.append([name, f"{first:.2f}", *rest])
    print_table(["Job", "To a new step, s", "To a step of all ranks, s", "Useful steps"], rows)


def commits(args: argparse.Namespace) -> None:
    setup = Setup(ROUNDEL, ["roundelrun", "-np", "2", "--respawn=0"])
    runs = [setup.measure("commit_worker.py") for _ in range(args.runs)]
    rows = []
    for label in ("DDP", "FSDP2"):
        commit, step, copy = (
            statistics.median(run[f"{label} {part}"] for run in runs) * 1e3
            for part in ("commit", "step", "copy")
        )
        rows.append(
            [label, f"**{commit / copy:.2f}**", *(f"{x:.1f}" for x in (commit, step, copy))]
        )
    print_table(["State", "Commit, in copies", "Commit", "Added to the step", "One copy"], rows)
