"""The benchmark against DeepSpeed and Intel MPI, which also reduce through shared memory.

The three libraries take turns in the same processes. Their times depend on whether the two cores
share a die, and on a virtual machine that changes from one job to the next.
"""

import argparse
import secrets
from pathlib import Path

import cases
import setups
import speed
from cases import DEEPSPEED, INTEL_MPI, ROUNDEL_TORCH
from setups import ROUNDEL, Command, Setup, print_table


def _setup(ranks: int, intel_mpi: Path, is_bound: bool) -> Setup:
    mpiexec: Command = [intel_mpi / "bin/mpiexec.hydra", "-localhost", "127.0.0.1"]
    port = setups.free_ports(1)
    variables = {
        # Only these jobs see Intel's files, which have the same names as Open MPI's.
        "I_MPI_ROOT": str(intel_mpi),
        "LD_LIBRARY_PATH": str(intel_mpi / "lib"),
        "MPI4PY_LIBMPI": str(intel_mpi / "lib/libmpi.so.12"),
        "I_MPI_FABRICS": "shm",
        "I_MPI_PIN": str(int(is_bound)),
        "ROUNDEL_RENDEZVOUS": f"127.0.0.1:{port}",
        "ROUNDEL_JOB_TOKEN": secrets.token_hex(),
        "DS_ACCELERATOR": "cpu",
        # DeepSpeed only names its segments after these two.
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
    }
    return Setup(ROUNDEL, [*mpiexec, "-n", str(ranks)], variables)


def peers(args: argparse.Namespace) -> None:
    runs = [
        _setup(args.ranks, args.intel_mpi, is_bound).measure("shared_memory_worker.py")
        for is_bound in (False, True) * args.runs
    ]

    def speed_up(ours: list[float], theirs: list[float]) -> str:
        ratios = [peer / own for own, peer in zip(ours, theirs, strict=True)]
        return f"**{min(theirs) / min(ours):.1f}x** ({min(ratios):.1f} to {max(ratios):.1f})"

    rows = []
    for case in cases.REDUCTIONS:
        libraries = (ROUNDEL_TORCH, DEEPSPEED, INTEL_MPI)
        times = [[run[f"{each} {case.label}"] for run in runs] for each in libraries]
        speed_ups = [speed_up(times[0], theirs) for theirs in times[1:]]
        rows.append([case.label, *speed_ups, *map(speed.microseconds, times)])
    speed_ups = [f"Speed-up over {peer}" for peer in (DEEPSPEED, INTEL_MPI)]
    print_table(["Case", *speed_ups, ROUNDEL, DEEPSPEED, INTEL_MPI], rows)
