"""One rank of the TensorFlow benchmark: averages ResNet-50's gradients inside a `tf.function`.

Horovod's environment runs this on Python 3.9.
"""

from __future__ import annotations

import importlib
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

import cases

SAMPLES = 12


class HorovodInterface:
    """Drives Roundel or Horovod through the same calls."""

    def __init__(self, module: str) -> None:
        self.hvd = importlib.import_module(module)
        self.hvd.init()
        self.rank: int = self.hvd.rank()
        self.size: int = self.hvd.size()

    def one_by_one(self, gradients: Callable[[], list[Any]]) -> Any:
        return [self.hvd.allreduce(each) for each in gradients()]

    def grouped(self, gradients: Callable[[], list[Any]]) -> Any:
        return self.hvd.grouped_allreduce(gradients())


class Strategy:
    """`MultiWorkerMirroredStrategy`, in processes that roundelrun has started."""

    def __init__(self) -> None:
        self.rank, self.size = int(os.environ["ROUNDEL_RANK"]), int(os.environ["ROUNDEL_SIZE"])
        workers = [f"127.0.0.1:{port}" for port in os.environ["WORKER_PORTS"].split()]
        task = {"type": "worker", "index": self.rank}
        os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": workers}, "task": task})
        self.strategy = tf.distribute.MultiWorkerMirroredStrategy()

    def one_by_one(self, gradients: Callable[[], list[Any]]) -> Any:
        return self._run(lambda context: [context.all_reduce("mean", g) for g in gradients()])

    def grouped(self, gradients: Callable[[], list[Any]]) -> Any:
        return self._run(lambda context: context.all_reduce("mean", gradients()))

    def _run(self, function: Callable[[Any], Any]) -> Any:
        return self.strategy.run(lambda: function(tf.distribute.get_replica_context()))


def time_average(reduce: Callable[[Any], Any], rank: int, size: int) -> float:
    """Returns the median seconds per call. As in training, the graph creates the gradients."""
    counts = cases.resnet50_gradients()

    def average(value: Any) -> Any:
        # The values differ, because TensorFlow would merge equal tensors into one.
        return reduce(lambda: [tf.fill([count], value + i) for i, count in enumerate(counts)])

    traced = tf.function(average, autograph=False)
    seconds = []
    for sample in range(SAMPLES + 2):
        value = tf.constant(float(sample + rank))
        start = time.perf_counter()
        results = traced(value)
        seconds.append(time.perf_counter() - start)
        for index, result in enumerate(results if sample in (0, SAMPLES + 1) else ()):
            if not np.allclose(result.numpy(), sample + (size - 1) / 2 + index):
                raise SystemExit(f"wrong average in gradient {index} on rank {rank}")
        del results
    return statistics.median(seconds[2:])


def main() -> None:
    name, folder = sys.argv[1:]
    tf.config.threading.set_intra_op_parallelism_threads(1)
    library = (
        HorovodInterface(f"{name}.tensorflow") if name in ("roundel", "horovod") else Strategy()
    )
    forms = {cases.ONE_BY_ONE: library.one_by_one, cases.GROUPED: library.grouped}
    results = {label: time_average(f, library.rank, library.size) for label, f in forms.items()}
    Path(folder, f"{library.rank}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main()
