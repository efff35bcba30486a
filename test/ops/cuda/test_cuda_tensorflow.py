"""TensorFlow on a real GPU with TEST_DEVICE=cuda, as in scripts/gpu, and otherwise on the mocks."""

import functools

import numpy as np
import pytest
import tensorflow as tf

import mock_xla_cuda
import regression
import roundel.tensorflow as hvd
from gpus import IS_REAL, own_ordinal
from jobs import ROOT, kept, raised
from roundel import _native

pytestmark = pytest.mark.skipif(not _native.nccl_built(), reason="this build has no NCCL")

compiled = functools.partial(tf.function, jit_compile=True, autograph=False)


def select_gpu():
    if not IS_REAL:
        mock_xla_cuda.install_for_tensorflow(own_ordinal())
    elif "gpu" not in kept:
        kept["gpu"] = tf.config.list_physical_devices("GPU")[own_ordinal()]
        tf.config.set_visible_devices(kept["gpu"], "GPU")
        tf.config.experimental.set_memory_growth(kept["gpu"], True)
        tf.config.experimental.enable_tensor_float_32_execution(False)


@pytest.fixture
def on_ranks(shared_job):
    variables = {} if IS_REAL else {"LD_LIBRARY_PATH": ROOT / "build/release/mocks"}
    run = functools.partial(shared_job, KERAS_BACKEND="tensorflow", **variables)
    run(select_gpu)
    return run


def lists(tensors):
    return [each.numpy().tolist() for each in tf.nest.flatten(tensors)]


def test_compiled_collectives_give_what_those_through_the_host_do(on_ranks):
    def program(x, factor):
        hvd.barrier()
        if hvd.rank() == 0:
            hvd.send(x, 1)
        return [
            x if hvd.rank() == 0 else hvd.recv(x, 0),
            hvd.grouped_allreduce([x, tf.cast(x, tf.int32), x[:0]], op=hvd.Sum),
            hvd.allreduce(x, prescale_factor=factor),
            hvd.broadcast(x, 1),
            hvd.allgather(x),
            hvd.reducescatter(x, op=hvd.Sum),
            hvd.alltoall(x[1:]),
            hvd.rank_op(),
        ]

    def use():
        arguments = tf.reshape(tf.range(15.0), [5, 3]) + 20 * hvd.rank(), tf.constant(3.0)
        expected = lists(program(*arguments))
        assert lists(tf.function(program, autograph=False)(*arguments)) == expected
        assert lists(compiled(program)(*arguments)) == expected

    on_ranks(use)


def test_one_collective_can_be_compiled_but_only_by_all_ranks(on_ranks):
    def use():
        average = compiled(hvd.grouped_allreduce)
        own = [tf.fill([2], 2.0 * hvd.rank())]
        uneven = average if hvd.rank() else hvd.grouped_allreduce
        raised(tf.errors.OpError, uneven, own, match="devices differ")
        return lists([average(own), tf.function(lambda: average(own), autograph=False)()])

    assert on_ranks(use) == [[[1, 1], [1, 1]]] * 2


def step_of(weights, **options):
    @compiled
    def step(inputs, targets):
        first, bias, second, offset = weights
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((tf.tanh(inputs @ first + bias) @ second + offset - targets) ** 2)
        gradients = hvd.DistributedGradientTape(tape, **options).gradient(loss, weights)
        for index, weight in enumerate(weights):
            weight.assign_sub(gradients[index] / 8)

    return step


@pytest.mark.long
def test_a_compressed_step_is_close_to_an_exact_one(on_ranks):
    def train(compression):
        weights = list(map(tf.Variable, regression.weights(0)))
        step = step_of(weights, compression=compression)
        for batch in regression.batches(hvd.rank(), 2, steps=8):
            step(*batch)
        return np.concatenate([each.numpy().ravel() for each in weights])

    def use():
        return train(hvd.Compression.fp16) - train(hvd.Compression.none)

    for difference in on_ranks(use):
        assert 0 < abs(difference).max() < 1e-3


@pytest.mark.skipif(IS_REAL, reason="it looks inside the mocks")
def test_a_steady_step_launches_plans_and_never_waits_for_the_gpu(on_ranks):
    def use():
        gpu, batches = mock_xla_cuda.gpu(), regression.batches(hvd.rank(), 2, steps=13)
        step = step_of(list(map(tf.Variable, regression.weights(0))))
        for batch in batches[:3]:
            step(*batch)
        before = gpu.plan_launches()
        gpu.set_holds_stream(True)
        for batch in batches[3:]:
            step(*batch)
        gpu.set_holds_stream(False)
        return gpu.plan_launches() - before

    assert on_ranks(use) == [10, 10]


@pytest.mark.parametrize("jit_compile", [True, False])
@pytest.mark.long
def test_keras_equals_one_process(on_ranks, jit_compile):
    def use():
        import keras

        import roundel.keras

        def fit(wrap, callbacks, rank, size):
            layers = [keras.layers.Dense(6, "tanh"), keras.layers.Dense(2)]
            model = keras.Sequential([keras.Input([4]), *layers])
            model.set_weights(regression.weights(0))
            optimizer = wrap(keras.optimizers.SGD(0.05, momentum=0.9))
            model.compile(optimizer, "mse", jit_compile=jit_compile)
            data, rows = regression.data(rank, size), regression.BATCH // size
            model.fit(*data, rows, shuffle=False, verbose=0, callbacks=callbacks)
            return model.get_weights()

        def hold_steady_steps(batch, logs):
            if not IS_REAL:
                mock_xla_cuda.gpu().set_holds_stream(3 <= batch < 20)

        hold = keras.callbacks.LambdaCallback(on_train_batch_begin=hold_steady_steps)
        broadcast = roundel.keras.callbacks.BroadcastGlobalVariablesCallback(0)
        launches = IS_REAL or mock_xla_cuda.gpu().plan_launches()
        together = fit(roundel.keras.DistributedOptimizer, [broadcast, hold], hvd.rank(), 2)
        assert IS_REAL or (mock_xla_cuda.gpu().plan_launches() > launches) == jit_compile
        return together, fit(lambda plain: plain, [], 0, 1)

    regression.assert_equal_one_process(on_ranks(use))
