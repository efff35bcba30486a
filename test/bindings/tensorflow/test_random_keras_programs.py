"""Random Keras programs on two ranks equal one process, or else raise or warn."""

import copy
import importlib.metadata
import pickle
import random
import warnings

import numpy as np
import pytest

import regression
from tensorflow_modes import SETTINGS

# What a program does between two calls of `fit`.
EVENTS = ["nothing", "recompile", "clone", "load", "deepcopy", "pickle", "freeze", "copy_callbacks"]
FAULTS = ["plain_load", "plain_deepcopy", "rate", "plateau_without_average"]


def draw(seed):
    chance = random.Random(seed)
    events = [chance.choice(EVENTS) for _ in range(2)]
    if chance.random() < 0.3:
        events[chance.randrange(2)] = chance.choice(FAULTS)
    callbacks = chance.sample(["schedule", "plateau"], chance.randint(0, 2))
    return chance.choice(["SGD", "Adam"]), callbacks, events


class Run:
    """With a size of 1, it is one process that has the global batch and a plain optimizer."""

    def __init__(self, keras, hvd, program, size, path):
        self.keras, self.hvd, self.size, self.path = keras, hvd, size, path
        self.rank = hvd.rank() if size > 1 else 0
        self.kind, names, self.events = program
        self.model = keras.Sequential(
            [keras.Input([4]), keras.layers.Dense(6, "tanh"), keras.layers.Dense(2)]
        )
        self.model.set_weights(regression.weights(self.rank))
        self.recompile()
        self.callbacks = []
        if "schedule" in names:
            self.callbacks.append(hvd.callbacks.LearningRateScheduleCallback(0.05, 0.5, 1))
        if "plateau" in names:
            self.callbacks.append(
                keras.callbacks.ReduceLROnPlateau("loss", 0.5, 0, mode="min", min_delta=9)
            )
        self.shared = [
            hvd.callbacks.BroadcastGlobalVariablesCallback(0),
            hvd.callbacks.MetricAverageCallback(),
        ]

    def train(self):
        inputs, targets = regression.data(self.rank, self.size, 2)
        for event in ["nothing", *self.events]:
            getattr(self, event)()
            self.model.run_eagerly = True  # Tracing would take most of the time.
            self.model.fit(
                inputs,
                targets,
                batch_size=regression.BATCH // self.size,
                epochs=2,
                shuffle=False,
                verbose=0,
                callbacks=self.shared * (self.size > 1) + self.callbacks,
            )
        return np.concatenate([each.ravel() for each in self.model.get_weights()])

    def nothing(self):
        pass

    def recompile(self):
        optimizer = getattr(self.keras.optimizers, self.kind)(0.02)
        is_shared = self.size > 1
        self.model.compile(
            self.hvd.DistributedOptimizer(optimizer) if is_shared else optimizer, "mse"
        )

    def clone(self):
        """Only rank 0 keeps the weights, so the callback must broadcast again."""
        weights, self.model = self.model.get_weights(), self.keras.models.clone_model(self.model)
        if self.rank == 0:
            self.model.set_weights(weights)
        self.recompile()

    def load(self):
        self.model.save(self.path)
        self.model = (self.hvd if self.size > 1 else self.keras.models).load_model(self.path)

    def deepcopy(self):
        self.plain_deepcopy()
        self.recompile()

    def pickle(self):
        self.model = pickle.loads(pickle.dumps(self.model))
        self.recompile()

    def freeze(self):
        self.model.layers[0].trainable = False
        self.recompile()

    def copy_callbacks(self):
        self.shared, self.callbacks = copy.deepcopy((self.shared, self.callbacks))

    def plain_load(self):
        self.model.save(self.path)
        self.model = self.keras.models.load_model(self.path)

    def plain_deepcopy(self):
        self.model = copy.deepcopy(self.model)

    def rate(self):
        if self.rank == 1:
            self.model.optimizer.learning_rate = 0.3

    def plateau_without_average(self):
        """Each rank decides on a metric of its own, which improves only on rank 0."""

        def add_metric(epoch, logs):
            logs["own_loss"] = -epoch if self.rank == 0 else epoch

        callbacks = self.keras.callbacks
        self.callbacks += [
            callbacks.LambdaCallback(on_epoch_end=add_metric),
            callbacks.ReduceLROnPlateau("own_loss", 0.5, 0, mode="min"),
        ]


def outcome(program, folder):
    """Returns the largest difference from one process, and Roundel's warnings."""
    keras, hvd = map(importlib.import_module, ("keras", "roundel.keras"))
    path = str(folder / f"{hvd.rank()}.keras")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        alone, shared = (Run(keras, hvd, program, size, path).train() for size in (1, 2))
    messages = [str(each.message) for each in caught if each.category is RuntimeWarning]
    return float(np.abs(alone - shared).max()), messages


@pytest.mark.long
@pytest.mark.parametrize("backend", ["tensorflow", "torch"])
@pytest.mark.parametrize("seed", range(30))
def test_a_program(shared_job, tmp_path, backend, seed):
    if backend != "tensorflow" and importlib.metadata.version("keras").startswith("2."):
        pytest.skip("Keras 2 has one back end")
    program = draw(seed)
    variables = SETTINGS if backend == "tensorflow" else {"KERAS_BACKEND": backend}
    has_fault = not set(program[2]).isdisjoint(FAULTS)
    for difference, messages in shared_job(outcome, program, tmp_path, **variables):
        assert (difference < 1e-4 and not messages) or (has_fault and messages), program
