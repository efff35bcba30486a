"""What is particular to TensorFlow's collectives and Keras's `fit` under jit_compile=True."""

import contextlib
import functools
import gc
import os
import re
import signal
import threading
import time
import weakref

import numpy as np
import pytest
import tensorflow as tf

import roundel.keras
import roundel.tensorflow as hvd
from jobs import raised
from roundel._compat import zip_strict
from tensorflow_modes import SETTINGS, evaluate, session

keras = tf.keras
compiled = functools.partial(tf.function, jit_compile=True, autograph=False)


@pytest.fixture
def on_ranks(shared_job):
    return functools.partial(shared_job, size=3, **SETTINGS)


@pytest.fixture
def on_two_ranks(shared_job):
    return functools.partial(shared_job, size=2, **SETTINGS)


def as_lists(tensors):
    return tf.nest.map_structure(lambda tensor: tensor.numpy().tolist(), tensors)


def each_collective(matrix):
    rank = hvd.rank()
    return {
        "average": hvd.allreduce(tf.transpose(matrix)),
        "ops": [hvd.allreduce(rank + 1, op=op) for op in (hvd.Min, hvd.Max, hvd.Product)],
        "adasum": hvd.allreduce(tf.one_hot(rank, 3), op=hvd.Adasum),
        "scaled": hvd.allreduce(
            tf.constant(1 / 3, tf.float64),
            op=hvd.Sum,
            prescale_factor=0.1,
            postscale_factor=30 / hvd.size_op(),
            timeout=tf.reduce_sum(matrix) + 100,
        ),
        "half": hvd.allreduce(2049.0, compression=hvd.Compression.fp16),
        "group": hvd.grouped_allreduce([rank, matrix, matrix], op=hvd.Sum, name='a "b" \\ é\n'),
        "allgather": hvd.grouped_allgather([matrix, matrix[:0]]),
        "broadcast": hvd.broadcast(matrix, 1),
        "alltoall": hvd.alltoall(tf.tile(matrix, [3, 1])),
        "splits": hvd.alltoall(matrix, [1, 1, 1]),
        "reducescatter": hvd.grouped_reducescatter([matrix, matrix[:1]], op=hvd.Sum),
        "place": [hvd.rank_op(), hvd.size_op(), hvd.local_rank_op(), hvd.local_size_op()],
        "included": hvd.process_set_included_op(),
    }


@pytest.mark.parametrize("shape", [[4, 2], [None, None]])
def test_each_collective_gives_what_it_gives_eagerly(on_ranks, shape):
    def use():
        function = compiled(each_collective, input_signature=[tf.TensorSpec(shape)])
        for rows in {4, shape[0] or 5}:
            matrix = tf.reshape(tf.range(2.0 * rows), [rows, 2]) * (hvd.rank() + 1)
            assert as_lists(function(matrix)) == as_lists(each_collective(matrix))

    on_ranks(use)


def test_every_dtype_is_kept(on_ranks):
    names = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32"

    def use():
        dtypes = [*names.split(), "float64", "complex64", "complex128"]
        tensors = [tf.cast([hvd.rank(), 0], dtype) for dtype in dtypes]
        for result, dtype in zip_strict(compiled(hvd.grouped_allgather)(tensors), dtypes):
            assert result.dtype == dtype
            assert as_lists(result) == as_lists(tf.cast([0, 0, 1, 0, 2, 0], dtype))

    on_ranks(use)


def test_calls_run_in_program_order_and_pair_with_eager_ones(on_ranks):
    def use():
        slow = tf.ones([200, 200])

        def program(rounds):
            # Each result has a size of its own, so another order would be a mismatch.
            first = hvd.allreduce((slow @ slow @ slow)[0, :1])
            hvd.allreduce(tf.ones(2))
            nested = tf.function(hvd.allreduce) if hvd.rank() else hvd.allreduce
            nested(tf.ones(3))
            tf.cond(rounds > 0, lambda: hvd.allreduce(tf.ones(4)), lambda: tf.ones(4))
            tf.cond(rounds < 0, lambda: hvd.allreduce(tf.ones(5)), lambda: tf.ones(5))
            (total,) = tf.while_loop(
                lambda x: x < rounds, lambda x: [x + hvd.allreduce(1, op=hvd.Sum)], [0]
            )
            hvd.barrier()
            return first, total, hvd.allreduce(tf.ones(6))[0]

        run = compiled(program) if hvd.rank() else program
        return [as_lists(run(tf.constant(7))) for _ in range(5)]

    assert on_ranks(use) == [[([40000], 9, 1)] * 5] * 3


def test_a_tape_outside_differentiates_a_compiled_function(on_ranks):
    def use():
        def loss_of(x):
            gathered, total = hvd.allgather(x * x), hvd.allreduce(tf.tile(x, [4]), op=hvd.Sum)
            return tf.reduce_sum(gathered * tf.range(6.0)) + tf.reduce_sum(total**2)

        def slopes(function):
            x = tf.Variable([1.0, hvd.rank()])
            with tf.GradientTape() as tape:
                loss = function(x)
            return as_lists(tape.gradient(loss, x))

        expected = slopes(loss_of)
        assert slopes(compiled(loss_of) if hvd.rank() else loss_of) == expected

    on_ranks(use)


def scaled_sum(x):
    return hvd.allreduce(x * x * (hvd.rank() + 1.0), op=hvd.Sum, prescale_factor=0.5)


def in_branch(x):
    return tf.cond(x > 0, lambda: scaled_sum(x), lambda: x)


def in_loop(x):
    def body(count, y):
        return count + 1, scaled_sum(y)

    return tf.while_loop(lambda count, _: count < 2, body, (0, x), maximum_iterations=2)[1]


@pytest.mark.parametrize("function", [in_branch, in_loop])
def test_gradients_pass_through_control_flow(on_ranks, function):
    def slope(function, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
        return tape.gradient(y, x)

    def use():
        x = tf.constant(2.0)
        assert slope(function, x) == compiled(slope)(function, x)
        if function is in_branch:  # TensorFlow cannot do this for any loop.
            assert slope(function, x) == slope(compiled(function), x)

    on_ranks(use)


def in_function(x):
    return tf.function(scaled_sum, autograph=False)(x)


def most_calls_in_a_row(function, *arguments):
    """Counts the custom calls on the longest path through the program's main computation."""
    text = function.experimental_get_compiler_ir(*arguments)("optimized_hlo")
    depths = {}
    for name, instruction in re.findall(r"(%\S+) = (.*)", text[text.index("\nENTRY") :]):
        before = [depths.get(each, 0) for each in re.findall(r"%[\w.-]+", instruction)]
        depths[name] = max(before, default=0) + bool(
            re.search(r" (custom-call|conditional)\(", instruction)
        )
    return max(depths.values())


@pytest.mark.parametrize("inner", [in_branch, in_function])
def test_independent_gradients_have_one_order(on_ranks, inner):
    """XLA may run calls in any order unless their data orders them, and they pair by order."""

    def three_calls(xs):
        return scaled_sum(xs[0]) + inner(xs[1]) + scaled_sum(xs[2])

    def use():
        xs = [tf.constant(each) for each in (1.0, 2.0, 3.0)]

        def slopes(function, xs):
            with tf.GradientTape() as tape:
                tape.watch(xs)
                y = function(xs)
            return y, tape.gradient(y, xs)

        step = compiled(functools.partial(slopes, tf.function(three_calls, autograph=False)))
        expected = as_lists(slopes(three_calls, xs))
        assert as_lists(step(xs)) == as_lists(slopes(compiled(three_calls), xs)) == expected
        return most_calls_in_a_row(step, xs)

    assert on_ranks(use) == [6] * 3


def test_a_gradient_has_a_gradient(on_ranks):
    def curvature(function):
        x = tf.Variable(2.0)
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                y = function(x) ** 2
            slope = inner.gradient(y, x)
        return outer.gradient(slope, x).numpy()

    for got, expected in on_ranks(lambda: list(map(curvature, [compiled(scaled_sum), scaled_sum]))):
        assert got == expected != 0


def test_a_compiled_step_does_not_keep_its_model_alive(on_ranks):
    def graph_of_a_step():
        weight = tf.Variable(1.0)

        @compiled
        def step():
            with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
                loss = hvd.allreduce(weight * weight)
            weight.assign_sub(tape.gradient(loss, weight))

        step()
        return weakref.ref(step.get_concrete_function().graph)

    def use():
        graph = graph_of_a_step()
        gc.collect()
        return graph() is None

    assert on_ranks(use) == [True] * 3


def test_a_process_set_and_a_session(on_ranks):
    def use():
        pair = hvd.add_process_set([1, 2])
        if pair.included():

            def program():
                rows = hvd.reducescatter(tf.range(3.0), op=hvd.Sum, process_set=pair)
                return rows, hvd.allgather([hvd.rank()], process_set=pair)

            assert evaluate("xla", program) == ([[0, 2], [4]][pair.rank()], [1, 2])
        hvd.remove_process_set(pair)
        with session() as opened:
            total = compiled(lambda x: hvd.allreduce(x, op=hvd.Sum))(tf.constant(2.0))
            opened.run(tf.compat.v1.local_variables_initializer())
            return opened.run(total)

    assert on_ranks(use) == [6] * 3


def test_a_failure_names_its_cause_and_keeps_the_variables_and_the_job(on_ranks):
    def use():
        weight = tf.Variable(tf.ones(100_000))

        @compiled
        def step(x):
            weight.assign_add(tf.ones_like(weight) * tf.reduce_sum(hvd.allreduce(x, name="w")))

        problem = 'FailedPreconditionError: allreduce "w": shapes differ: ranks 0-1 gave'
        raised(tf.errors.InternalError, step, tf.ones(2 + hvd.rank() // 2), match=problem)
        step(tf.ones(2))
        uneven = tf.ones(1 + hvd.rank() // 2)
        problem = "compiled it for [36] rows, but 4 came"
        raised(tf.errors.InternalError, compiled(hvd.allgather), uneven, match=problem)
        raised(tf.errors.InternalError, compiled(hvd.allgather), tf.ones([]), match="dimension")
        return set(weight.numpy())

    assert on_ranks(use) == [{3}] * 3


def test_what_xla_cannot_compile_is_refused(on_ranks):
    def use():
        rows = tf.ones(4)
        for splits in ([2, 1, 1], [1, 1], [-1] * 3, tf.constant([1, 1, 1])):
            raised(ValueError, compiled(hvd.alltoall), rows, splits, match="3 equal constants")
        any_rank = compiled(lambda x: hvd.allreduce(x), input_signature=[tf.TensorSpec(None)])
        raised(ValueError, any_rank, rows, match="number of dimensions")
        raised(TypeError, compiled(hvd.allgather), tf.constant(["a"]), match="type string")
        # XLA pads a tensor whose size depends on the data. The padding must not be reduced.
        positive = compiled(lambda x: hvd.allgather(tf.boolean_mask(x, x > 0)))
        raised(tf.errors.OpError, positive, tf.constant([1.0, -1.0]), match="(?i)dynamic")

    on_ranks(use)


def test_ctrl_c_interrupts_a_call_or_follows_it(on_ranks):
    def use():
        call = compiled(lambda: hvd.allreduce(1, timeout=10))
        call()
        if hvd.rank() == 0:
            threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
            raised(KeyboardInterrupt, lambda: (call(), time.sleep(60)))
        else:  # Older versions run the call on a thread that no signal reaches, so it has to end.
            time.sleep(1)
            with contextlib.suppress(tf.errors.InternalError):
                call()
        hvd.reset()

    on_ranks(use)


def embedding_network(seed):
    keras.utils.set_random_seed(seed)
    return keras.Sequential(
        [
            keras.layers.Embedding(20, 4),
            keras.layers.Dense(6, "tanh"),
            hvd.SyncBatchNormalization(name="norm"),
            keras.layers.GlobalAveragePooling1D(),
            keras.layers.Dense(2),
        ],
        name="network",  # It is in the op's name, and earlier tests made models on only one rank.
    )


def wrapped(plain, **options):
    return roundel.keras.DistributedOptimizer(plain, **options)


OPTIMIZERS = {
    "momentum": lambda: wrapped(keras.optimizers.SGD(0.1, momentum=0.9)),
    # Keras takes the norm of slices without adding up those of one row.
    "clipped": lambda: wrapped(
        keras.optimizers.SGD(0.1, global_clipnorm=0.1), sparse_as_dense=True
    ),
    "loss scaling": lambda: keras.mixed_precision.LossScaleOptimizer(
        wrapped(keras.optimizers.SGD(0.1))
    ),
    "passes": lambda: wrapped(
        keras.optimizers.Adam(0.01, epsilon=1e-3), backward_passes_per_step=2, sparse_as_dense=True
    ),
}


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.long_except("momentum")
def test_fit_gives_the_weights_of_a_fit_without_xla(on_two_ranks, kind):
    def train(jit_compile):
        # The model is unbuilt and differs by rank. The last batch is short, and differs too.
        model, rows = embedding_network(hvd.rank()), 41 + hvd.rank()
        random = np.random.default_rng(hvd.rank())
        tokens, targets = random.integers(20, size=(rows, 3)), random.normal(size=(rows, 2))
        model.compile(OPTIMIZERS[kind](), "mse", jit_compile=jit_compile)
        assert model.jit_compile == jit_compile
        callbacks = [roundel.keras.callbacks.BroadcastGlobalVariablesCallback(0)]
        model.fit(tokens, targets, 4, epochs=2, callbacks=callbacks, shuffle=False, verbose=0)
        roundel.keras.check_replicas(model)
        return model.get_weights()

    def use():
        untrained = embedding_network(0)
        untrained.build([None, 3])
        trained = train(True)
        for got, expected in zip_strict(trained, train(False)):
            np.testing.assert_allclose(got, expected, rtol=0, atol=1e-5)
        assert not np.allclose(trained[0], untrained.get_weights()[0], atol=1e-3)

    on_two_ranks(use)
