"""Optax's checks for drifting replicas and for the source of a NaN."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import roundel.jax as hvd
from faults import STEPS_TO_NOTICE, assert_drift, assert_nan_source, with_one_bit_flipped
from jobs import guard_warnings

in_each_mode = pytest.mark.parametrize("is_compiled", [False, True])


@pytest.fixture
def on_ranks(shared_job):
    return functools.partial(shared_job, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=2)


def parameters():
    return {"layer": {"bias": np.ones(3, "f"), "kernel": np.ones((30, 3), "f")}}


def warnings_of(plain, steps, is_compiled=True):
    """Each step is a pair of parameters and gradients."""
    optimizer = hvd.DistributedOptimizer(plain)
    update = jax.jit(optimizer.update) if is_compiled else optimizer.update
    state = optimizer.init(parameters())
    with guard_warnings() as messages, hvd.synchronized():
        for params, gradients in steps:
            _, state = update(gradients, state, params)
    return messages


def steps_with_a_nan():
    bad = parameters()
    bad["layer"]["kernel"][4, 1] = np.nan if hvd.rank() == 1 else 0
    return [(parameters(), gradients) for gradients in (parameters(), bad, parameters())]


@in_each_mode
def test_one_flipped_bit_is_named(on_ranks, is_compiled):
    def use():
        same, own = parameters(), parameters()
        if hvd.rank() == 1:
            own["layer"]["kernel"] = with_one_bit_flipped(own["layer"]["kernel"])
        steps = [(same, same)] * 3 + [(own, same)] * STEPS_TO_NOTICE
        return warnings_of(optax.identity(), steps, is_compiled)

    assert_drift(on_ranks(use), "layer.kernel")


@in_each_mode
def test_the_source_of_a_nan_is_named(on_ranks, is_compiled):
    def use():
        return warnings_of(optax.identity(), steps_with_a_nan(), is_compiled)

    assert_nan_source(on_ranks(use), 2, "layer.kernel")


def test_a_skipped_step_is_silent_and_an_injected_rate_is_compared(on_ranks):
    def use():
        plain = optax.inject_hyperparams(optax.sgd)(learning_rate=0.5 / (1 + hvd.rank()))
        return warnings_of(optax.apply_if_finite(plain, 5), steps_with_a_nan())

    for (message,) in on_ranks(use):
        assert message.startswith("step 2: the learning rates differ")
        assert message.endswith("gave 0.25")


def test_an_update_can_still_be_batched_and_differentiated(on_ranks):
    def use():
        optimizer = hvd.DistributedOptimizer(optax.sgd(0.5))

        def update(value):
            return optimizer.update(value * (1 + hvd.rank()), optimizer.init(value), value)[0]

        return jax.jit(jax.vmap(jax.grad(update)))(jnp.ones(2)).tolist()

    assert on_ranks(use) == [[-0.5, -0.5], [-1, -1]]


def test_an_optimizer_that_is_made_for_each_update_compares_what_it_trains(on_ranks):
    def use():
        def make(learning_rate):
            return hvd.DistributedOptimizer(optax.sgd(learning_rate))

        own = np.full(2, hvd.rank(), "f")
        params = {"frozen": jnp.zeros(2, jnp.int8), "state": own, "trained": own}
        optimizer = optax.inject_hyperparams(make)(learning_rate=0.1)
        state = optimizer.init(params)
        with guard_warnings() as messages:
            for _ in range(2):
                optimizer.update({"frozen": None, "state": None, "trained": own}, state, params)
        return messages

    assert_drift(on_ranks(use), "trained")
