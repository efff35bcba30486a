"""One rank of the benchmark on a slow link: times three collectives of the same size."""

import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import cases
import roundel.numpy as hvd


def main() -> None:
    hvd.init()
    values = np.empty(cases.SHAPED_BYTES // cases.FLOAT_BYTES, np.float32)
    total = hvd.size() * (hvd.size() + 1) / 2

    def median_seconds(call: Callable[[], np.ndarray], expected: float) -> float:
        seconds = []
        for _ in range(3):
            values.fill(hvd.rank() + 1)
            hvd.barrier()
            start = time.perf_counter()
            result = call()
            hvd.barrier()
            seconds.append(time.perf_counter() - start)
            if not (result == expected).all():
                raise SystemExit(f"wrong result on rank {hvd.rank()}")
        return statistics.median(seconds)

    results = {
        "allreduce": median_seconds(lambda: hvd.allreduce_(values, op=hvd.Sum), total),
        "broadcast": median_seconds(lambda: hvd.broadcast_(values, 0), 1),
        "reducescatter": median_seconds(lambda: hvd.reducescatter(values, op=hvd.Sum), total),
    }
    (Path(sys.argv[1]) / f"{hvd.rank()}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main()
