"""The tape, the v1 optimizer and batch normalisation, against one process."""

import contextlib
import functools

import numpy as np
import pytest
import tensorflow as tf

import regression
import roundel.tensorflow as hvd
from jobs import raised
from roundel._compat import zip_strict
from tensorflow_modes import MODES, SETTINGS, evaluate, in_mode, session

v1 = tf.compat.v1
eager_and_traced = pytest.mark.parametrize("mode", MODES[:2])
also_compiled = pytest.mark.parametrize("mode", [*MODES[:2], "xla"])


@pytest.fixture
def on_ranks(shared_job):
    return functools.partial(shared_job, size=2, **SETTINGS)


def loss_of(variables, inputs, targets):
    w1, b1, w2, b2 = variables
    return tf.reduce_mean((tf.tanh(inputs @ w1 + b1) @ w2 + b2 - targets) ** 2)


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("eager", {}),
        ("function", {}),
        ("function", {"groups": 3, "gradient_predivide_factor": 4}),
        ("xla", {"groups": 3, "gradient_predivide_factor": 4}),
    ],
)
def test_fifty_steps_with_the_tape_equal_one_process(on_ranks, mode, options):
    def train(rank, size):
        variables = [tf.Variable(each) for each in regression.weights(rank)]
        if size > 1:
            hvd.broadcast_variables(variables, root_rank=0)

        def step(inputs, targets):
            with tf.GradientTape() as tape:
                loss = loss_of(variables, inputs, targets)
            tape = hvd.DistributedGradientTape(tape, **options) if size > 1 else tape
            gradients, _ = tf.clip_by_global_norm(tape.gradient(loss, variables), 0.5)
            for variable, gradient in zip_strict(variables, gradients):
                variable.assign_sub(0.1 * gradient)

        step = in_mode(mode, step)
        for batch in regression.batches(rank, size):
            step(*batch)
        return [variable.numpy() for variable in variables]

    regression.assert_equal_one_process(on_ranks(lambda: (train(hvd.rank(), 2), train(0, 1))))


@pytest.mark.parametrize(("passes", "resource"), [(1, True), (1, False), (2, True), (2, False)])
def test_fifty_steps_in_a_session_equal_one_process(on_ranks, passes, resource):
    def train(rank, size, passes):
        with tf.Graph().as_default():
            variables = [v1.Variable(w, use_resource=resource) for w in regression.weights(rank)]
            feeds = [v1.placeholder(tf.float32, [None, width]) for width in (4, 2)]
            optimizer, hooks = v1.train.MomentumOptimizer(0.05, 0.9), []
            if size > 1:
                optimizer = hvd.DistributedOptimizer(
                    optimizer, backward_passes_per_step=passes, average_aggregated_gradients=True
                )
                hooks = [hvd.BroadcastGlobalVariablesHook(0)]
            global_step = v1.train.get_or_create_global_step()
            step = optimizer.minimize(loss_of(variables, *feeds), global_step)
            with v1.train.MonitoredSession(hooks=hooks) as opened:
                for inputs, targets in regression.batches(rank, size):
                    for part in zip_strict(np.split(inputs, passes), np.split(targets, passes)):
                        opened.run(step, dict(zip_strict(feeds, part)))
                assert opened.run(global_step) == regression.STEPS * passes
                return opened.run(variables)

    def use():
        if not resource:  # TensorFlow cannot assign to a reference variable in a v2 branch.
            v1.disable_control_flow_v2()
        try:
            return train(hvd.rank(), 2, passes), train(0, 1, 1)
        finally:
            v1.enable_control_flow_v2()

    regression.assert_equal_one_process(on_ranks(use))


@pytest.mark.parametrize("passes", [1, 2])
def test_adasum_combines_the_changes(on_ranks, passes):
    def use():
        with session() as opened:
            weight = v1.Variable([1.0, 1.0])
            optimizer = v1.train.GradientDescentOptimizer(1)
            optimizer = hvd.DistributedOptimizer(
                optimizer, op=hvd.Adasum, backward_passes_per_step=passes
            )
            step = optimizer.minimize(weight[hvd.rank()] * 1, var_list=[weight])
            opened.run([v1.global_variables_initializer(), v1.local_variables_initializer()])
            for _ in range(4):
                opened.run(step)
            return opened.run(weight).tolist()

    # Changes at right angles are added.
    assert on_ranks(use) == [[-3, -3]] * 2


@eager_and_traced
def test_local_sparse_and_unused_sources(on_ranks, mode):
    def use():
        layer = tf.keras.layers.Dense(1, use_bias=False)
        shared, own, unused, table = (tf.Variable(each) for each in (1.0, 1.0, 1.0, [[1.0]] * 3))
        layer.build([None, 1])

        def program():
            factor = hvd.rank() + 1.0
            with hvd.PartialDistributedGradientTape(tf.GradientTape(), local_layers=layer) as tape:
                row = tf.gather(table, [hvd.rank()])
                loss = (shared + own + layer(tf.ones([1, 1])) + row) * factor
            tape.register_local_source(own)
            sources = [shared, own, unused, table, *layer.trainable_weights]
            local, others = tape.get_local_and_global_gradients(loss, sources)
            assert [id(source) for source, _ in local] == [id(sources[1]), id(sources[4])]
            dense, nothing, sparse = (gradient for _, gradient in others)
            assert nothing is None
            return [gradient for _, gradient in local], dense, sparse.values, sparse.indices

        return evaluate(mode, program)

    for rank, results in enumerate(on_ranks(use)):
        half = (rank + 1) / 2
        assert results == ([half, [[half]]], 1.5, [[0.5], [1]], [0, 1])


def test_gradients_that_a_branch_leaves_out_count_as_zero(on_ranks):
    def use():
        sources = {name: tf.Variable([[1.0], [1.0]]) for name in ("a", "b", "table", "mixed")}
        with tf.GradientTape() as tape:
            if hvd.rank() == 0:
                loss = 2 * sources["a"] + tf.gather(sources["mixed"], [0, 0])
            else:
                loss = 4 * sources["b"] + tf.gather(sources["table"], [1, 1]) + sources["mixed"]
        gradients = hvd.DistributedGradientTape(tape).gradient(loss, sources)
        assert isinstance(gradients["table"], tf.IndexedSlices)
        return {k: tf.convert_to_tensor(g).numpy().ravel().tolist() for k, g in gradients.items()}

    assert on_ranks(use) == [{"a": [1, 1], "b": [2, 2], "table": [0, 1], "mixed": [1.5, 0.5]}] * 2


def test_graphs_with_different_gradients_do_not_pair(on_ranks):
    def use():
        sources = [tf.Variable(1.0), tf.Variable(1.0)]

        def slope_of(index):
            with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
                loss = sources[index] * 2
            return tape.gradient(loss, sources)[index]

        # The first time, each rank lacks the other's parameter. The second time, it has both.
        for _ in range(2):
            program = functools.partial(slope_of, hvd.rank())
            error = raised(tf.errors.FailedPreconditionError, evaluate, "function", program)
            assert "all ranks must have gradients for the same variables" in str(error)
            assert [evaluate("function", functools.partial(slope_of, i)) for i in (0, 1)] == [2, 2]

    on_ranks(use)


@also_compiled
def test_reduced_gradients_are_compressed_and_can_be_differentiated(on_ranks, mode):
    def use():
        weight = tf.Variable(1 + 2**-12)  # float16 rounds it to 1.

        def program():
            with tf.GradientTape() as outer:
                with tf.GradientTape() as inner:
                    loss = (hvd.rank() + 1) * weight**2
                tape = hvd.DistributedGradientTape(inner, compression=hvd.Compression.fp16)
                slope = tape.gradient(loss, weight)
            return slope, outer.gradient(slope, weight)

        return evaluate(mode, program)

    assert on_ranks(use) == [(3, 2), (3, 4)]


def test_steps_go_on_after_a_retrace_on_one_rank_and_after_a_failure(on_ranks):
    def use():
        weights = [tf.Variable(tf.ones([1 << 20])) for _ in range(2)]  # A bucket each.

        @tf.function(autograph=False)
        def step(inputs, divisor):
            with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
                first = tf.debugging.check_numerics(weights[0], "")
                loss = tf.reduce_sum(inputs) * tf.reduce_sum(first / divisor + weights[1])
            return [each[-1] for each in tape.gradient(loss, weights)]

        def run(rows, divisor=1.0):
            return [float(each) for each in step(tf.ones([rows]), tf.constant(divisor))]

        results = [run(1), run(1), run(1 + 2 * hvd.rank())]
        raised(tf.errors.InvalidArgumentError, run, 1, 0.0)  # In the gradient of the first.
        hvd.barrier()
        return [*results, run(4)]

    assert on_ranks(use) == [[[1, 1], [1, 1], [2, 2], [4, 4]]] * 2


def test_a_gradient_of_another_shape_is_named(on_ranks):
    def use():
        weight = tf.Variable(tf.ones([2 + hvd.rank()]), name="weight")
        with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
            loss = tf.reduce_sum(weight)
        return str(raised(tf.errors.FailedPreconditionError, tape.gradient, loss, weight))

    for message in on_ranks(use):
        assert "shapes differ" in message
        assert '"weight:0 (variable 0)"' in message


def test_a_rank_outside_the_set_keeps_its_gradients(on_ranks):
    def use():
        alone, weight = hvd.add_process_set([1]), tf.Variable(1.0)
        with tf.GradientTape() as tape:
            loss = weight * hvd.rank()
        gradient = hvd.DistributedGradientTape(tape, process_set=alone).gradient(loss, weight)
        hvd.barrier()
        hvd.remove_process_set(alone)
        return float(gradient)

    assert on_ranks(use) == [0, 1]


@pytest.mark.parametrize("in_session", [False, True])
def test_an_elastic_state_is_restored_and_shared(on_ranks, in_session):
    def use():
        with session() if in_session else contextlib.nullcontext() as opened:
            value_of = opened.run if opened else np.array
            weight = v1.Variable([hvd.rank()])
            value_of(weight.initializer)
            state = hvd.elastic.TensorFlowState(None if opened else [weight], step=hvd.rank() + 5)
            value_of(weight.assign([9]))
            state.step = 9
            state.restore()
            restored = (value_of(weight).tolist(), state.step)
            state.sync()
            return restored, (value_of(weight).tolist(), state.step)

    assert on_ranks(use) == [(([0], 5), ([0], 5)), (([1], 6), ([0], 5))]


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"op": hvd.Sum, "gradient_predivide_factor": 2}, "needs op=Average"),
        ({"op": hvd.Max}, "Average, Sum or Adasum"),
        ({"op": hvd.Adasum, "average_aggregated_gradients": True}, "Adasum does not take"),
        ({"groups": 0}, "positive count"),
        ({"backward_passes_per_step": 0}, "1 or more"),
        ({"backward_passes_per_step": 2}, "in eager mode"),
    ],
)
def test_bad_options_are_refused(options, problem):
    optimizer = v1.train.GradientDescentOptimizer(1)
    raised(ValueError, hvd.DistributedOptimizer, optimizer, **options, match=problem)


@also_compiled
def test_synchronised_normalisation_equals_one_process(on_ranks, mode):
    def normalise(layer, rows, reduce):
        inputs = tf.constant(regression.data(steps=2)[0].reshape(8, 2, 1, 4)[rows] + 10)
        layer.build(inputs.shape)

        def program():
            with tf.GradientTape() as tape:
                tape.watch(inputs)
                outputs = layer(inputs, training=True)
                loss = tf.reduce_sum(outputs**3)
            by_input, by_scale = tape.gradient(loss, [inputs, layer.gamma])
            return outputs, by_input, reduce(by_scale)

        return (*evaluate(mode, program), layer.moving_variance.numpy())

    def use():
        rows = slice(hvd.rank(), None, 2)
        total = functools.partial(hvd.allreduce, op=hvd.Sum)
        ours = normalise(hvd.SyncBatchNormalization(), rows, total)
        unfused = {} if hasattr(tf.keras, "ops") else {"fused": False}
        whole = normalise(tf.keras.layers.BatchNormalization(**unfused), slice(None), tf.identity)
        for got, expected in zip_strict(ours, (whole[0][rows], whole[1][rows], *whole[2:])):
            np.testing.assert_allclose(got, expected, rtol=1e-3, atol=1e-3)
        raised(ValueError, hvd.SyncBatchNormalization, fused=True)

    on_ranks(use)
