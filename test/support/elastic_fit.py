"""Keras's `fit` in a job that starts on one host, gains a second, and then loses the first.

The first argument is the file that lists the hosts, and --xla compiles the step. It prints the
state before and after each `fit`.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

import keras
import numpy as np

import roundel.keras as hvd

EPOCHS, STEPS = 3, 4
ADD_HOST_AT, KILL_AT = (1, 2), (2, 3)
"""Each is a count of finished epochs and batches. The survivor fails in a reduction."""


class ChangeHosts(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        now = (state.epoch, state.batch)
        if now == ADD_HOST_AT and hvd.size() == 1:
            Path(sys.argv[1]).write_text("127.0.0.2\n127.0.0.3\n")
            while True:
                state.commit()
                time.sleep(0.05)
        if now == KILL_AT and hvd.size() == 2 and hvd.rank() == 0:
            os.kill(os.getpid(), signal.SIGKILL)


def print_state():
    hvd.check_replicas([*model.weights, *model.optimizer.variables])
    iterations = int(model.optimizer.iterations.numpy())
    print(json.dumps([hvd.size(), state.epoch, state.batch, iterations]))


@hvd.elastic.run
def train(state):
    print_state()
    inputs = np.random.default_rng(hvd.rank()).normal(size=(STEPS, 2))
    options = {"batch_size": 1, "epochs": EPOCHS - state.epoch, "verbose": 0}
    model.fit(inputs, inputs.sum(axis=1), callbacks=callbacks, **options)
    print_state()


hvd.init()
model = keras.Sequential([keras.Input([2]), keras.layers.Dropout(0.1), keras.layers.Dense(1)])
# Both changes interrupt gradient accumulation, except on JAX, which runs without it here.
passes = 1 if keras.backend.backend() == "jax" else 4
optimizer = hvd.DistributedOptimizer(keras.optimizers.Adam(), backward_passes_per_step=passes)
model.compile(optimizer, "mse", **({"jit_compile": True} if "--xla" in sys.argv else {}))
state = hvd.elastic.KerasState(model, epoch=0, batch=0)
callbacks = [
    hvd.callbacks.BroadcastGlobalVariablesCallback(0),
    hvd.elastic.CommitStateCallback(state),
    hvd.elastic.UpdateBatchStateCallback(state),
    hvd.elastic.UpdateEpochStateCallback(state),
    ChangeHosts(),
]
train(state)
