"""Keras's `fit` in a job that starts on one host, gains a second, and then loses the first.

It takes the file that lists the hosts, and prints what each call of `fit` begins and ends with.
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
ARRIVAL, DEATH = (1, 2), (2, 1)
"""After so many epochs and batches."""


class Fate(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        now = (state.epoch, state.batch)
        if now == ARRIVAL and hvd.size() == 1:
            Path(sys.argv[1]).write_text("127.0.0.2\n127.0.0.3\n")
            while True:
                state.commit()
                time.sleep(0.05)
        if now == DEATH and hvd.size() == 2 and hvd.rank() == 0:
            os.kill(os.getpid(), signal.SIGKILL)


def tell():
    hvd.check_replicas([*model.weights, *model.optimizer.variables])
    iterations = int(model.optimizer.iterations.numpy())
    print(json.dumps([hvd.size(), state.epoch, state.batch, iterations]))


@hvd.elastic.run
def train(state):
    tell()
    inputs = np.random.default_rng(hvd.rank()).normal(size=(STEPS, 2))
    options = {"batch_size": 1, "epochs": EPOCHS - state.epoch, "verbose": 0}
    model.fit(inputs, inputs.sum(axis=1), callbacks=callbacks, **options)
    tell()


hvd.init()
model = keras.Sequential([keras.Input([2]), keras.layers.Dropout(0.1), keras.layers.Dense(1)])
# Both changes come in the middle of a window, where there are windows.
passes = 1 if keras.backend.backend() == "jax" else 4
optimizer = hvd.DistributedOptimizer(keras.optimizers.Adam(), backward_passes_per_step=passes)
model.compile(optimizer, "mse")
state = hvd.elastic.KerasState(model, epoch=0, batch=0)
callbacks = [
    hvd.callbacks.BroadcastGlobalVariablesCallback(0),
    hvd.elastic.CommitStateCallback(state),
    hvd.elastic.UpdateBatchStateCallback(state),
    hvd.elastic.UpdateEpochStateCallback(state),
    Fate(),
]
train(state)
