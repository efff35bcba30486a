"""One rank of the Keras benchmark: a step of `fit` on TensorFlow, with and without XLA."""

from __future__ import annotations

import importlib
import json
import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

import cases

keras = tf.keras
BATCH, INPUTS = 32, 784
STEPS, EPOCHS = 20, 6
WIDTHS = {"3 wide layers, 7 MiB": [1024, 1024], "50 narrow layers": [32] * 49}


class Clock(keras.callbacks.Callback):  # type: ignore[misc, name-defined]
    def __init__(self) -> None:
        super().__init__()
        self.ends: list[float] = []

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.ends.append(time.perf_counter())


def compiled_model(widths: list[int], jit_compile: bool, hvd: Any) -> Any:
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(width, "tanh") for width in widths]
    model = keras.Sequential([keras.Input([INPUTS]), *layers, keras.layers.Dense(10)])
    # Horovod takes only the legacy optimizers of Keras 2.
    optimizers = keras.optimizers if hasattr(keras, "ops") else keras.optimizers.legacy
    plain = optimizers.SGD(0.01)
    model.compile(hvd.DistributedOptimizer(plain) if hvd else plain, "mse", jit_compile=jit_compile)
    return model


def time_steps(models: dict[str, Any], data: Any) -> dict[str, float]:
    """Returns the median seconds per step. The models take turns, so that noise hits all alike."""
    seconds: dict[str, list[float]] = {label: [] for label in models}
    for _ in range(EPOCHS):
        for label, model in models.items():
            clock = Clock()
            model.fit(data, callbacks=[clock], shuffle=False, verbose=0)
            seconds[label] += np.diff(clock.ends).tolist()
    return {label: statistics.median(each) for label, each in seconds.items()}


def check_replicas(library: str, label: str, model: Any) -> None:
    gather = importlib.import_module(f"{library}.tensorflow").allgather_object
    if len(set(gather(float(model.get_weights()[0].sum())))) > 1:
        raise SystemExit(f"the ranks' weights differ in {label}")


def main() -> None:
    name, folder = sys.argv[1:]
    tf.config.threading.set_intra_op_parallelism_threads(1)
    hvd = None if name == cases.ALONE else importlib.import_module(f"{name}.tensorflow.keras")
    if hvd:
        hvd.init()
    random = np.random.default_rng(hvd.rank() if hvd else 0)
    batch = tuple(random.normal(size=(BATCH, n)).astype(np.float32) for n in (INPUTS, 10))
    data = tf.data.Dataset.from_tensors(batch).repeat(STEPS)

    results: dict[str, float] = {}
    for title, widths in WIDTHS.items():
        # Horovod's ops for XLA run only on a GPU.
        for jit_compile in (False, True) if name == "roundel" else (False,):
            label = f"{title}, `jit_compile={jit_compile}`"
            models = {f"{label} {cases.ALONE}": compiled_model(widths, jit_compile, None)}
            if hvd:
                models[label] = compiled_model(widths, jit_compile, hvd)
            results |= time_steps(models, data)
            if hvd:
                check_replicas(name, label, models[label])
    Path(folder, f"{os.getpid()}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main()
