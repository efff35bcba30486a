"""Keras callbacks and layers that are copied, saved or used again."""

import copy
import functools
import importlib
import pickle
import warnings

import numpy as np
import pytest

from jobs import raised
from roundel._compat import zip_strict
from tensorflow_modes import SETTINGS

INPUTS = np.arange(16, dtype="float32").reshape(8, 2) / 8


@pytest.fixture
def on_ranks(shared_job):
    def with_modules(function):
        return function(*map(importlib.import_module, ("keras", "roundel.keras")))

    return functools.partial(shared_job, with_modules, **SETTINGS)


def compiled(keras, optimizer, value=0.0):
    layer = keras.layers.Dense(1, kernel_initializer=keras.initializers.Constant(value))
    model = keras.Sequential([keras.Input([2]), layer])
    model.compile(optimizer, "mse", run_eagerly=True)
    return model


def fit(model, *callbacks, steps=1):
    inputs = INPUTS[:steps]
    model.fit(inputs, inputs[:, :1], batch_size=1, verbose=0, callbacks=list(callbacks))


def test_the_broadcast_callback_serves_another_model_and_survives_a_copy(on_ranks):
    def use(keras, hvd):
        def model_of_this_rank():
            return compiled(keras, hvd.DistributedOptimizer(keras.optimizers.SGD(0.0)), hvd.rank())

        callback, kernels = hvd.callbacks.BroadcastGlobalVariablesCallback(1), []
        unused = pickle.dumps(callback)
        for way in (lambda c: c, lambda c: c, copy.copy, lambda _: pickle.loads(unused)):
            fit(model := model_of_this_rank(), way(callback))
            kernels.append(model.get_weights()[0][0, 0])

        partial = hvd.callbacks.BroadcastGlobalVariablesCallback(0, "", model.weights[:1])
        raised(ValueError, fit, model, copy.deepcopy(partial), match="so are its local variables")
        return kernels

    assert on_ranks(use) == [[1] * 4] * 2


def test_a_model_that_has_lost_its_distributed_optimizer_gets_a_warning(on_ranks, tmp_path):
    def use(keras, hvd):
        model = compiled(keras, hvd.DistributedOptimizer(keras.optimizers.SGD(0.1)))
        path = str(tmp_path / f"{hvd.rank()}.keras")
        model.save(path)
        counts = []
        for each in (model, hvd.load_model(path), keras.models.load_model(path)):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                each.run_eagerly = True
                fit(each, hvd.callbacks.BroadcastGlobalVariablesCallback(0))
            counts.append(sum("is not distributed" in str(each.message) for each in caught))
        return counts

    assert on_ranks(use) == [[0, 0, 1]] * 2


def test_a_warm_up_ends_at_the_full_rate_after_a_copy_and_with_other_data(on_ranks):
    def use(keras, hvd):
        model = compiled(keras, hvd.DistributedOptimizer(keras.optimizers.SGD(0.5)))
        callback, rates = hvd.callbacks.LearningRateWarmupCallback(0.125, 1), []
        copies = [copy.deepcopy(callback), pickle.loads(pickle.dumps(callback))]
        for each, steps in zip_strict([*copies, callback, callback], [2, 2, 2, 4]):
            fit(model, each, steps=steps)
            rates.append(float(model.optimizer.learning_rate))
        return rates

    assert on_ranks(use) == [[0.125] * 4] * 2


def test_iterations_counts_every_accumulated_pass(on_ranks):
    def use(keras, hvd):
        optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.1), backward_passes_per_step=3)
        fit(model := compiled(keras, optimizer), steps=7)
        return int(model.optimizer.iterations)

    assert on_ranks(use) == [7, 7]


def test_a_cloned_or_saved_normalisation_keeps_its_process_set(on_ranks, tmp_path):
    def use(keras, hvd):
        layer_class = importlib.import_module("roundel.tensorflow").SyncBatchNormalization
        sets = [hvd.add_process_set([rank]) for rank in range(2)]
        means = []
        for members in (hvd.global_process_set, sets[hvd.rank()]):
            model = keras.Sequential([keras.Input([1]), layer_class(process_set=members)])
            model.save(path := str(tmp_path / f"{hvd.rank()}.keras"))
            for each in (keras.models.clone_model(model), keras.models.load_model(path)):
                batch = np.full((2, 1), hvd.rank(), "float32")
                means.append(round(float(np.mean(each(batch, training=True))), 2))
        for members in sets:
            hvd.remove_process_set(members)
        raised(ValueError, each, batch, training=True, match="is not registered")
        return means

    assert on_ranks(use) == [[-1, -1, 0, 0], [1, 1, 0, 0]]
