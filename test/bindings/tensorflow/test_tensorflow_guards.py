"""The tape's and the v1 optimizer's checks for drifting replicas and for the source of a NaN."""

import functools

import numpy as np
import pytest
import tensorflow as tf

import roundel.tensorflow as hvd
from faults import STEPS_TO_NOTICE, assert_drift, assert_nan_source, with_one_bit_flipped
from jobs import guard_warnings
from tensorflow_modes import MODES, SETTINGS, in_mode, session


@pytest.fixture
def on_ranks(shared_job):
    return functools.partial(shared_job, size=2, **SETTINGS)


def make_step(mode, own=None):
    """Returns a dense variable, an embedding, and a function that reduces their gradients."""
    dense = tf.Variable(tf.ones([30, 3]), name="dense")
    table = tf.Variable(tf.ones([200, 2]), name="table")
    sources = [dense, table] if own is None else [dense, table, own]

    def step(factor):
        with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
            loss = factor * tf.reduce_sum(dense) + tf.reduce_sum(tf.gather(table, [hvd.rank()]))
        if own is not None:
            tape.register_local_source(own)
        tape.gradient(loss, sources)

    run = in_mode(mode, step)
    return dense, table, lambda factor=1.0: run(tf.constant(factor))


@pytest.mark.parametrize("mode", [*MODES[:2], "xla"])
@pytest.mark.parametrize("name", ["dense", "table"])
def test_one_flipped_bit_is_named(on_ranks, mode, name):
    def use():
        *variables, step = make_step(mode)
        for _ in range(3):
            step()
        variable = variables[name == "table"]
        if hvd.rank() == 1:
            variable.assign(with_one_bit_flipped(variable.numpy()))
        with guard_warnings() as messages:
            for _ in range(STEPS_TO_NOTICE):
                step()
        return messages

    assert_drift(on_ranks(use), name)


def test_local_variables_and_a_broadcast_after_the_first_step_pass(on_ranks):
    def use():
        dense, _, step = make_step("function", own=tf.Variable(float(hvd.rank())))
        dense.assign_add(tf.fill([30, 3], float(hvd.rank())))
        with guard_warnings() as messages:
            step()
            hvd.broadcast_variables([dense], 0)
            for _ in range(2 + hvd.rank()):
                step()
            hvd.join()
            step()
        return messages

    assert on_ranks(use) == [[], []]


@pytest.mark.parametrize("mode", [*MODES[:2], "xla"])
def test_the_source_of_a_nan_is_named(on_ranks, mode):
    def use():
        *_, step = make_step(mode)
        with guard_warnings() as messages:
            for factor in (1.0, np.nan if hvd.rank() == 1 else 1.0, np.nan):
                step(factor)
        return messages

    assert_nan_source(on_ranks(use), 2, "dense")


def test_a_session_tells_an_overflow(on_ranks):
    def use():
        with session() as opened, guard_warnings() as messages:
            weight = tf.compat.v1.Variable(1.0, name="weight")
            plain = tf.compat.v1.train.GradientDescentOptimizer(0.1)
            update = hvd.DistributedOptimizer(plain, op=hvd.Sum).minimize(3e38 * weight)
            opened.run(weight.initializer)
            opened.run(update)
        return messages

    for (message,) in on_ranks(use):
        assert message.startswith('step 1: the gradient of "weight:0 (variable 0)" is not finite')
        assert "the sum overflowed" in message


def test_two_checks_of_one_model_in_a_session_may_run_in_any_order(on_ranks):
    def use():
        with session() as opened:
            weight = tf.compat.v1.Variable(1.0)
            own = tf.compat.v1.Variable(float(hvd.rank()))  # It has no gradient.
            optimizer = hvd.DistributedOptimizer(tf.compat.v1.train.GradientDescentOptimizer(0.1))
            slopes = [optimizer.compute_gradients(n * weight, [weight, own])[0][0] for n in (1, 2)]
            opened.run([weight.initializer, own.initializer])
            return {tuple(opened.run(slopes)) for _ in range(200)}

    assert on_ranks(use) == [{(1, 2)}] * 2


@pytest.mark.parametrize("is_inlined", [True, False])
def test_a_function_may_call_a_step_several_times(on_ranks, is_inlined):
    def use():
        variables = [tf.Variable(tf.ones(size)) for size in (1 << 18, 3)]

        @tf.function(experimental_attributes={"_noinline": not is_inlined})
        def gradients(factor):
            with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
                loss = tf.add_n([tf.reduce_sum(each * each) for each in variables]) * factor
            return [each[0] for each in tape.gradient(loss, variables)]

        outer = tf.function(
            lambda: [gradients(tf.constant(hvd.rank() + n)) for n in (0.0, 1.0, 2.0)]
        )
        return {tuple(np.ravel(outer()).tolist()) for _ in range(10)}

    assert on_ranks(use) == [{(1, 1, 3, 3, 5, 5)}] * 2
