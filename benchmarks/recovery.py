"""Compares Roundel with torchrun on the time from killing rank 0 to the next finished step.

Both train the same network and resume from the last step: Roundel from a commit, torchrun from a
checkpoint. Roundel continues with the surviving ranks, whereas torchrun restarts all ranks.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from setups import HERE, LOOPBACK, ROUNDEL, execute, print_table

RANKS = 3
TORCHRUN = "`torchrun`"
LAUNCHERS = {
    ROUNDEL: ["roundelrun", "-np", str(RANKS), "--min-np", str(RANKS - 1)],
    # The monitor interval is a tenth of torchrun's default.
    TORCHRUN: [
        *("torchrun", "--master-addr=127.0.0.1", f"--nproc-per-node={RANKS}"),
        *("--max-restarts=1", "--monitor-interval=0.01", "--no-python"),
    ],
}


def seconds_to_recover(library: str) -> float:
    with tempfile.TemporaryDirectory() as name:
        program = [sys.executable, str(HERE / "recovery_worker.py"), name]
        execute([*LAUNCHERS[library], *program], LOOPBACK)
        folder = Path(name)
        stepped = max(float(file.read_text()) for file in folder.glob("stepped.*"))
        return stepped - float((folder / "killed").read_text())


def elastic(args: argparse.Namespace) -> None:
    times: dict[str, list[float]] = {library: [] for library in LAUNCHERS}
    for _ in range(args.runs):
        for library, seconds in times.items():
            seconds.append(seconds_to_recover(library))
    ratio = statistics.median(times[TORCHRUN]) / statistics.median(times[ROUNDEL])
    cells = [f"{statistics.median(t):.3f} ({min(t):.3f} to {max(t):.3f})" for t in times.values()]
    row = [f"From a kill to the next step, {RANKS} ranks", f"**{ratio:.0f}x**", *cells]
    print_table(["Case", "Speed-up", *times], [row])
