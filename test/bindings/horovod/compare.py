"""Runs the same programs on Horovod and on Roundel, and fails at any difference in values, shapes,
types, gradients or exception classes that docs/guides/migrating.md does not list."""

import argparse
import itertools
import json
import math
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from roundel._compat import zip_strict

FRAMEWORKS = ["torch", "tensorflow"]
MIGRATING = Path(__file__).parents[3] / "docs/guides/migrating.md"

DOCUMENTED = {
    "gloo_built": "`gloo_built()`",
    "broadcast_object_fn": "`broadcast_object_fn`",
    "mixed group on all": "mixes dense and sparse",
    "mixed group on a set": "mixes dense and sparse",
    "cuda_built": "`cuda_built()`",
    "nccl_built": "`nccl_built()`",
    "strided": "strided",
    "bfloat16": "bfloat16",
    "SyncBatchNorm on the CPU": "`SyncBatchNorm`",
    "scalar allgather": "of a scalar",
    "Adasum training on 3 ranks": "a power of two",
    "Adasum of torch.float32 on 3 ranks": "a power of two",
    "Adasum of torch.float64 on 3 ranks": "a power of two",
    "Product after a join": "Min, Max or Product",
    "allgather after a join": "A joined rank",
    "broadcast after a join": "A joined rank",
}
"""For each case that is meant to differ, words from where the manual says so."""
DOCUMENTED_PATTERNS = {
    r"gradient of (grouped_)?allreduce .*\b(Min|Max|Product)\b": "exact gradient"
}
"""The same for families of cases, by a regular expression for their labels."""


def same(theirs, ours, tolerance):
    if isinstance(theirs, dict) and isinstance(ours, dict):
        if "raises" in theirs and "raises" in ours:
            return bool(theirs["raises"]) and set(theirs["raises"]) <= set(ours["raises"])
        return theirs.keys() == ours.keys() and all(
            same(theirs[k], ours[k], tolerance) for k in theirs
        )
    if isinstance(theirs, list) and isinstance(ours, list):
        return len(theirs) == len(ours) and all(
            same(*pair, tolerance) for pair in zip_strict(theirs, ours)
        )
    if isinstance(theirs, float) and isinstance(ours, float):
        return math.isclose(theirs, ours, rel_tol=tolerance, abs_tol=tolerance)
    return theirs == ours


def outcomes(launcher, python, framework, ranks):
    programs = Path(__file__).with_name(f"{framework}_programs.py")
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"PATH": f"{python.parent}:{os.environ['PATH']}"}
        command = ["timeout", "600", *launcher, "-np", str(ranks), python, programs, folder]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        if done.returncode != 0:
            raise SystemExit(done.stdout + done.stderr)
        return [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(ranks)]


def compare(horovod, framework, ranks):
    """Returns how many differences the manual does not list."""
    theirs = outcomes([horovod / "bin/mpirun"], horovod / "bin/python", framework, ranks)
    ours = outcomes(["horovodrun", "--mpi"], Path(sys.executable), framework, ranks)
    cases, differences = set(), {}
    for rank, (their, our) in enumerate(zip_strict(theirs, ours)):
        cases |= their.keys() | our.keys()
        for label in their.keys() | our.keys():
            tolerance = 1e-3 if "fp16" in label else 2e-6
            if not same(their.get(label), our.get(label), tolerance):
                differences.setdefault(label, (rank, their.get(label), our.get(label)))

    manual = " ".join(MIGRATING.read_text().split())
    listed = {label for label, words in DOCUMENTED.items() if words in manual}
    for pattern, words in DOCUMENTED_PATTERNS.items():
        listed |= {label for label in cases if words in manual and re.match(pattern, label)}
    unlisted = sorted(differences.keys() - listed)
    print("Differ as documented:", ", ".join(sorted(differences.keys() & listed)))
    for label in unlisted:
        rank, their, our = differences[label]
        print(f"{label}, on rank {rank}:\n  Horovod: {their!s:.700}\n  Roundel: {our!s:.700}")
    documented = len(differences) - len(unlisted)
    print(
        f"{framework}, {ranks} ranks: of {len(cases)} cases, {documented} differ as documented, "
        f"{len(unlisted)} otherwise"
    )
    return len(unlisted)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--horovod", type=Path, required=True, help="Horovod's conda environment")
    # With 4, Horovod corrupts its heap.
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 3])
    parser.add_argument("--frameworks", nargs="+", choices=FRAMEWORKS, default=FRAMEWORKS)
    args = parser.parse_args()
    runs = itertools.product(args.frameworks, args.ranks)
    sys.exit(1 if sum(compare(args.horovod.resolve(), *run) for run in runs) else 0)


if __name__ == "__main__":
    main()
