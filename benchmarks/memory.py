"""One rank of the memory benchmark: how far each case raises the peak of resident memory."""

import json
import re
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

import roundel.numpy as hvd
from cases import FLOAT_BYTES, KIB, MIB

NAMES = 1_000_000
BURST = 100


def peak_bytes() -> int:
    found = re.search(r"VmHWM:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) * KIB


def growth(action: Callable[[], object]) -> int:
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = peak_bytes()
    action()
    return peak_bytes() - before


def reduce_in_place(mebibytes: int, step: int) -> int:
    """Starts a fresh runtime, so that every case includes the staging memory."""
    array = np.ones(mebibytes * MIB // FLOAT_BYTES * step, np.float32)[::step]
    hvd.init()
    extra = growth(lambda: hvd.allreduce_(array, op=hvd.Sum))
    if not array.min() == array.max() == hvd.size():
        raise SystemExit("wrong sum")
    hvd.shutdown()
    return extra


def reduce_new_names(first: int, count: int) -> None:
    arrays = np.ones((BURST, 1), np.float32)
    for start in range(first, first + count, BURST):
        for handle in [hvd.allreduce_async_(a, name=f"n{start + i}") for i, a in enumerate(arrays)]:
            hvd.synchronize(handle)
    if not (arrays == 1).all():
        raise SystemExit("wrong average")


def main() -> None:
    results = {
        "Sum of 16 MiB": reduce_in_place(16, step=1),
        "Sum of 1 GiB": reduce_in_place(1024, step=1),
        "Sum of 512 MiB, strided": reduce_in_place(512, step=2),
    }
    hvd.init()
    results["10,000 operations with new names"] = growth(lambda: reduce_new_names(0, 10_000))
    results["1,000,000 more"] = growth(lambda: reduce_new_names(10_000, NAMES))
    Path(sys.argv[1], f"{hvd.rank()}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main()
