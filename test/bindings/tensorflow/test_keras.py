"""Keras on each of its back ends. Keras is imported by the ranks, which choose the back end."""

import functools
import importlib.metadata
import sys

import numpy as np
import pytest

import faults
import regression
from jobs import environment, guard_warnings, raised, run
from roundel._compat import zip_strict
from tensorflow_modes import SETTINGS, session

IS_KERAS_2 = importlib.metadata.version("keras").startswith("2.")
BACKENDS = ["tensorflow"] if IS_KERAS_2 else ["tensorflow", "torch", "jax"]
slow_on_jax = pytest.mark.parametrize(
    "backend",
    [pytest.param(each, marks=[pytest.mark.long] * (each == "jax")) for each in BACKENDS],
)


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def on_ranks(shared_job, backend):
    """Passes the function the modules `keras` and `roundel.keras`."""

    def with_modules(function):
        if backend == "jax":  # Keras would take seconds to import it, and nothing may need it.
            sys.modules["tensorflow"] = None
        return function(*map(importlib.import_module, ("keras", "roundel.keras")))

    variables = SETTINGS if backend == "tensorflow" else {"KERAS_BACKEND": backend}
    return functools.partial(shared_job, with_modules, **variables)


def network(keras, seed, built=True):
    first, _, second, _ = map(keras.initializers.Constant, regression.weights(seed))
    model = keras.Sequential(
        [
            keras.layers.Dense(6, "tanh", kernel_initializer=first),
            keras.layers.Dense(2, kernel_initializer=second),
        ]
    )
    if built:
        model.build([None, 4])
    return model


def fit(model, rank, size, batch=regression.BATCH, steps=regression.STEPS, **options):
    inputs, targets = regression.data(rank, size, steps)
    return model.fit(inputs, targets, batch_size=batch // size, shuffle=False, verbose=0, **options)


def loss_scaling(keras, optimizer, **options):
    return keras.mixed_precision.LossScaleOptimizer(optimizer, **options)


def gradients_of(keras, model, inputs, targets):
    if keras.backend.backend() == "torch":
        model.zero_grad()
        ((model(inputs) - keras.ops.convert_to_tensor(targets)) ** 2).mean().backward()
        return [weight.value.grad for weight in model.trainable_weights]
    if keras.backend.backend() == "jax":

        def loss_at(weights):
            return ((model.stateless_call(weights, [], inputs)[0] - targets) ** 2).mean()

        grad = importlib.import_module("jax").grad
        return grad(loss_at)([weight.value for weight in model.trainable_weights])
    tf = importlib.import_module("tensorflow")
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(inputs) - targets) ** 2)
    return tape.gradient(loss, model.trainable_weights)


OPTIMIZERS = {
    "clipped": lambda keras: keras.optimizers.Adam(0.02, global_clipnorm=0.1),
    "loss scaling": lambda keras: loss_scaling(keras, keras.optimizers.SGD(0.1, momentum=0.9)),
}
if IS_KERAS_2:
    OPTIMIZERS["legacy"] = lambda keras: keras.optimizers.legacy.Adam(0.02, clipnorm=0.1)


@pytest.mark.parametrize("backend", [each for each in BACKENDS if each == "torch"])
def test_gradients_match_by_position_whatever_a_rank_has_applied_before(on_ranks):
    def use(keras, hvd):
        base, head = keras.Variable(0.0), keras.Variable(0.0)
        optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0))
        optimizer.build([base, head])
        own = keras.ops.convert_to_tensor(2.0 * hvd.rank())
        if hvd.rank() == 0:
            optimizer.apply_gradients([(own, head)])
        importlib.import_module("roundel.torch").join()
        for _ in range(2):
            optimizer.apply_gradients([(own, base), (100 * own, head), (own, base)])
        pairs = [(own, base), (own, head)][: 1 + hvd.rank()]
        raised(hvd.MismatchError, optimizer.apply_gradients, pairs, match="different numbers")
        return float(base.numpy()), float(head.numpy())

    assert on_ranks(use) == [(-4, -200)] * 2


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_fifty_steps_of_fit_equal_one_process(on_ranks, kind):
    def use(keras, hvd):
        # Without its weights until the first batch, and different on each rank.
        model, alone = network(keras, hvd.rank(), built=kind != "clipped"), network(keras, 0)
        model.compile(hvd.DistributedOptimizer(OPTIMIZERS[kind](keras)), "mse")
        alone.compile(OPTIMIZERS[kind](keras), "mse")
        callbacks = hvd.callbacks
        ours = [callbacks.BroadcastGlobalVariablesCallback(0), callbacks.MetricAverageCallback()]
        losses = [fit(model, hvd.rank(), 2, callbacks=ours), fit(alone, 0, 1)]
        assert losses[0].history["loss"] == pytest.approx(losses[1].history["loss"], rel=1e-4)
        hvd.check_replicas(model)
        return model.get_weights(), alone.get_weights()

    regression.assert_equal_one_process(on_ranks(use))


@pytest.mark.parametrize("backend", BACKENDS[2:])
def test_on_jax_passes_are_left_to_keras_and_steps_may_share_a_program(on_ranks):
    def use(keras, hvd):
        plain = keras.optimizers.SGD(0.1, momentum=0.9, gradient_accumulation_steps=2)
        model, alone = network(keras, 0), network(keras, 0)
        model.compile(hvd.DistributedOptimizer(plain), "mse", steps_per_execution=4)
        alone.compile(keras.optimizers.SGD(0.1, momentum=0.9), "mse")
        wrap = functools.partial(hvd.DistributedOptimizer, backward_passes_per_step=2)
        raised(ValueError, wrap, alone.optimizer, match="on JAX, give .*accumulation_steps")
        fit(model, hvd.rank(), 2, batch=regression.BATCH // 2, steps=10)
        fit(alone, 0, 1, steps=10)
        return model.get_weights(), alone.get_weights()

    regression.assert_equal_one_process(on_ranks(use))


@pytest.mark.parametrize("backend", BACKENDS[:2])
def test_passes_add_up_to_one_update(on_ranks):
    def use(keras, hvd):
        model, alone = network(keras, 0), network(keras, 0)
        optimizer = keras.optimizers.SGD(0.05, momentum=0.9)
        model.compile(hvd.DistributedOptimizer(optimizer, backward_passes_per_step=2), "mse")
        alone.compile(keras.optimizers.SGD(0.1, momentum=0.9), "mse")
        fit(model, hvd.rank(), 2, batch=regression.BATCH // 2, steps=10)
        fit(alone, 0, 1, steps=10)
        assert int(model.optimizer.iterations.numpy()) == 20
        return model.get_weights(), alone.get_weights()

    regression.assert_equal_one_process(on_ranks(use))


@pytest.mark.skipif(not IS_KERAS_2, reason="Keras 3 has no sessions")
def test_fit_on_a_session_adds_up_passes_and_warms_up(on_ranks):
    def use(keras, hvd):
        with session():
            model, alone = network(keras, hvd.rank()), network(keras, 0)
            optimizer = keras.optimizers.legacy.SGD(0.05)
            model.compile(hvd.DistributedOptimizer(optimizer, backward_passes_per_step=2), "mse")
            alone.compile(keras.optimizers.legacy.SGD(0.1), "mse")
            callback = hvd.callbacks.BroadcastGlobalVariablesCallback(0)
            fit(model, hvd.rank(), 2, batch=regression.BATCH // 2, steps=10, callbacks=[callback])
            fit(alone, 0, 1, steps=10)
            weights = model.get_weights(), alone.get_weights()
            callback = hvd.callbacks.LearningRateWarmupCallback(0.08, warmup_epochs=2)
            rates = fit(alone, 0, 1, steps=2, epochs=2, callbacks=[callback]).history["lr"]
            assert rates == pytest.approx([0.06, 0.08])
            return weights

    regression.assert_equal_one_process(on_ranks(use))


@pytest.mark.parametrize("backend", ["tensorflow"])
def test_a_train_step_with_two_optimizers_resumes_from_one_rank(on_ranks):
    def use(keras, hvd):
        class Pair(keras.Model):
            def __init__(self, seed, wrap):
                super().__init__()
                self.first, self.second = network(keras, seed), network(keras, seed, built=False)
                self.compile(wrap(keras.optimizers.SGD(0.1)))
                self.other = wrap(keras.optimizers.SGD(0.1, momentum=0.9))

            def train_step(self, batch):
                for part, optimizer in ((self.first, self.optimizer), (self.second, self.other)):
                    gradients = gradients_of(keras, part, *batch[:2])
                    optimizer.apply_gradients(zip_strict(gradients, part.trainable_weights))
                return {"loss": 0.0}

        def callbacks():
            return [hvd.callbacks.BroadcastGlobalVariablesCallback(0)]

        model, alone = Pair(hvd.rank(), hvd.DistributedOptimizer), Pair(0, lambda plain: plain)
        for restored in [alone] if hvd.rank() else [alone, model]:
            restored.second.build([None, 4])
            restored.other.build(restored.second.trainable_weights)
            restored.other.variables[-1].assign([1, 1])
        fit(model, hvd.rank(), 2, steps=3, callbacks=callbacks())
        fit(alone, 0, 1, steps=3)
        weights = model.get_weights(), alone.get_weights()

        # The second callback finds the step traced, and then only one rank traces it again.
        fit(model, hvd.rank(), 2, steps=3, callbacks=callbacks())
        model.train_on_batch(*(each[hvd.rank() :] for each in regression.data(0, 2, steps=1)))
        hvd.check_replicas(model)
        return weights

    regression.assert_equal_one_process(on_ranks(use))


@pytest.mark.parametrize("backend", BACKENDS[2:])
def test_on_jax_a_second_optimizer_has_the_root_s_state_before_the_first_step(on_ranks):
    def use(keras, hvd):
        class Pair(keras.Model):
            def __init__(self):
                super().__init__()
                self.weight = self.add_weight((), "zeros")
                self.other = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0, momentum=0.5))
                self.other.build([self.weight])
                self.slots = list(self.other.variables)  # So that the step is given them.
                self.compile("sgd")
                self.built = True

            def train_step(self, state, _):
                weights, slots = self.other.stateless_apply(state[1], [1.0 * hvd.rank()], state[0])
                return {}, (weights, slots, *state[2:])

        model = Pair()
        model.other.momentums[0].assign(8.0 * hvd.rank())
        fit(model, 0, 1, steps=1, callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(1)])
        return float(model.weight.numpy())

    assert on_ranks(use) == [3.5, 3.5]


@slow_on_jax
def test_a_custom_loop_clips_the_average(on_ranks):
    def use(keras, hvd):
        def train(optimizer, rank, size):
            model = network(keras, 0)
            for batch in regression.batches(rank, size, steps=10):
                gradients = gradients_of(keras, model, *batch)
                optimizer.apply_gradients(zip_strict(gradients, model.trainable_weights))
            return model.get_weights()

        plain = OPTIMIZERS["clipped"](keras)
        return train(hvd.DistributedOptimizer(plain), hvd.rank(), 2), train(plain, 0, 1)

    regression.assert_equal_one_process(on_ranks(use))


@pytest.mark.parametrize("outermost", ["distributed", "loss scaling"])
@slow_on_jax
def test_all_ranks_skip_a_step_that_overflows_on_one(on_ranks, outermost):
    def use(keras, hvd):
        wrappers = [
            hvd.DistributedOptimizer,
            functools.partial(loss_scaling, keras, initial_scale=8),
        ]
        inner, outer = wrappers[:: -1 if outermost == "distributed" else 1]
        model = network(keras, 0)
        model.compile(outer(inner(keras.optimizers.SGD(0.1))), "mse")
        (inputs, targets), good = regression.batches(hvd.rank(), 2, steps=2)
        before = model.get_weights()
        model.train_on_batch(inputs, targets + (np.inf if hvd.rank() == 1 else 0))
        np.testing.assert_array_equal(model.get_weights()[0], before[0])
        model.train_on_batch(*good)
        assert not np.array_equal(model.get_weights()[0], before[0])
        hvd.check_replicas(model)
        optimizer = model.optimizer
        return float((optimizer.loss_scale if IS_KERAS_2 else optimizer.dynamic_scale).numpy())

    assert on_ranks(use) == [4, 4]


@pytest.mark.parametrize("backend", ["tensorflow"])
@pytest.mark.parametrize("clipped", [False, True])
def test_a_distributed_tape_and_optimizer_together_sum_once(on_ranks, clipped):
    def use(keras, _):
        tf, hvd = map(importlib.import_module, ("tensorflow", "roundel.tensorflow"))
        weight = tf.Variable(0.0)
        optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), op=hvd.Sum)
        with hvd.DistributedGradientTape(tf.GradientTape(), op=hvd.Sum) as tape:
            loss = weight * (hvd.rank() + 1)
        gradient = tape.gradient(loss, weight)
        optimizer.apply_gradients([(tf.minimum(gradient, 9) if clipped else gradient, weight)])
        optimizer.apply_gradients([(tf.constant(10.0), weight)])
        return float(weight)

    assert on_ranks(use) == [-23, -23]


@slow_on_jax
def test_local_layers_stay_apart(on_ranks):
    def use(keras, hvd):
        model = network(keras, 0, built=False)
        optimizer = keras.optimizers.SGD(0.1)
        model.compile(
            hvd.PartialDistributedOptimizer(optimizer, local_layers=model.layers[1]), "mse"
        )
        fit(model, hvd.rank(), 2, steps=2)
        hvd.check_replicas(model.layers[0])
        return model.get_weights()[2].tolist()

    first, second = on_ranks(use)
    assert first != second


@pytest.mark.long_except("tensorflow")
def test_a_saved_model_loads_without_roundel_and_resumes_from_one_rank(on_ranks, backend, tmp_path):
    path = str(tmp_path / "model.keras")

    def use(keras, hvd):
        def compiled(seed):
            model = network(keras, seed)
            model.compile(hvd.DistributedOptimizer(keras.optimizers.Adam(0.02)), "mse")
            return model

        model = compiled(0)
        fit(model, hvd.rank(), 2, steps=5)
        if hvd.rank() == 1:
            model.save(path)
        resumed = hvd.load_model(path) if hvd.rank() == 1 else compiled(7)
        fit(model, hvd.rank(), 2, steps=5)
        callback = hvd.callbacks.BroadcastGlobalVariablesCallback(1)
        fit(resumed, hvd.rank(), 2, steps=5, callbacks=[callback])
        assert type(resumed.optimizer).__name__ == "Adam"
        return resumed.get_weights(), model.get_weights()

    regression.assert_equal_one_process(on_ranks(use), tolerance=0)
    program = f"""if True:
        import sys
        sys.modules["roundel"] = None
        if {backend == "jax"}:
            sys.modules["tensorflow"] = None
        import keras
        print(keras.models.load_model({path!r}).optimizer.iterations.numpy())"""
    done = run(sys.executable, "-c", program, env=environment(KERAS_BACKEND=backend))
    assert done.stdout.split() == ["5"]


@slow_on_jax
def test_a_registered_optimizer_keeps_its_name_and_settings(on_ranks):
    def use(keras, hvd):
        @keras.utils.register_keras_serializable("tests")
        class Own(keras.optimizers.AdamW):
            pass

        plain = Own(0.5, weight_decay=1.0)
        plain.exclude_from_weight_decay(var_names=["kernel"])
        optimizer = hvd.DistributedOptimizer(hvd.DistributedOptimizer(plain))
        assert type(keras.optimizers.deserialize(keras.optimizers.serialize(optimizer))) is Own
        model = network(keras, 0)
        before = model.get_weights()[0]
        optimizer.apply_gradients([(weight * 0, weight) for weight in model.trainable_weights])
        np.testing.assert_array_equal(model.get_weights()[0], before)
        raised(ValueError, hvd.DistributedOptimizer, "adam", match="expected an optimizer")
        raised(ValueError, hvd.DistributedOptimizer, plain, op=hvd.Adasum, match="not Adasum")

    on_ranks(use)


@slow_on_jax
def test_the_rate_warms_up_and_decays_with_corrected_momentum(on_ranks):
    def use(keras, hvd):
        class Record(keras.callbacks.Callback):
            def on_train_batch_end(self, batch, logs=None):
                rates.append(float(self.model.optimizer.learning_rate.numpy()))

        rates = []
        model = network(keras, 0)
        model.compile(keras.optimizers.SGD(0.5, momentum=0.5), lambda _, outputs: outputs * 2)
        callbacks = [
            hvd.callbacks.LearningRateWarmupCallback(0.08, warmup_epochs=2),
            hvd.callbacks.LearningRateScheduleCallback(0.08, 0.5, start_epoch=2),
            Record(),
        ]
        history = fit(model, 0, 1, steps=2, epochs=4, callbacks=callbacks).history
        assert history["lr"] == pytest.approx(rates[1::2])
        return rates, model.get_weights()[3][0]

    expected = [0.05, 0.06, 0.07, 0.08, 0.08, 0.08, 0.04, 0.04]
    # The last bias has the gradient 1, so its velocity at a rate of 1 is 1, 1.5, 1.75 and so on.
    moved = sum(rate * (2 - 0.5**step) for step, rate in enumerate(expected))
    assert on_ranks(use) == [(pytest.approx(expected), pytest.approx(-moved))] * 2


@slow_on_jax
def test_metrics_that_only_some_ranks_have_and_the_best_checkpoint(on_ranks, tmp_path):
    def use(keras, hvd):
        logs = {"loss": float(hvd.rank()), "note": "text"} | ({} if hvd.rank() else {"val": 3.0})
        hvd.callbacks.MetricAverageCallback().on_epoch_end(0, logs)
        model = network(keras, 0)
        model.compile("sgd", "mse")
        best = hvd.callbacks.BestModelCheckpoint("loss")
        raised(ValueError, fit, model, 0, 1, callbacks=[best], match="set the filepath")
        best.filepath = str(tmp_path / str(hvd.rank()) / "best.keras")
        fit(model, 0, 1, steps=1, callbacks=[best])
        return logs

    assert on_ranks(use) == [{"loss": 0.5, "note": "text", "val": 3}, {"loss": 0.5, "note": "text"}]
    assert len(list(tmp_path.glob("*/best.keras"))) == 2


def test_collectives_on_plain_values(on_ranks):
    def use(_, hvd):
        rank = hvd.rank()
        results = [
            hvd.allreduce(float(rank)),
            hvd.allgather([rank]),
            hvd.broadcast(np.array([rank]), 1),
            hvd.reducescatter([1.0, 2.0], op=hvd.Sum),
        ]
        own = np.array([rank + 5], np.int32)
        results += [hvd.recv(own, 0), own] if rank else [hvd.send(own, 1)]
        return [np.asarray(each).tolist() for each in results]

    assert on_ranks(use) == [[0.5, [0, 1], [1], [2], None], [0.5, [0, 1], [1], [4], [5], [6]]]


def test_a_rate_that_a_callback_changes_on_one_rank_is_named(on_ranks):
    def use(keras, hvd):
        model = network(keras, 0)
        model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.5)), "mse")
        halve = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / (1 + epoch))
        with guard_warnings() as messages:
            fit(model, hvd.rank(), 2, steps=2, epochs=2, callbacks=[halve] * hvd.rank())
        return messages

    for (message,) in on_ranks(use):
        assert message.startswith("step 3: the learning rates differ")


@pytest.mark.long
@pytest.mark.parametrize("backend", ["tensorflow"])
def test_a_fit_that_one_rank_ends_early_is_a_deadlock(on_ranks):
    def use(keras, hvd):
        import tensorflow as tf

        model = network(keras, 0)
        model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD()), "mse")

        def train():
            fit(model, hvd.rank(), 2, epochs=1 + hvd.rank())
            hvd.barrier()

        raised(tf.errors.FailedPreconditionError, train, match="deadlock")

    on_ranks(use)


def test_a_flipped_bit_and_the_source_of_a_nan_are_named(on_ranks):
    def use(keras, hvd):
        model = network(keras, 0)
        model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.0)), "mse")
        fit(model, hvd.rank(), 2, steps=3)
        kernel = model.layers[1].kernel
        if hvd.rank() == 1:
            kernel.assign(faults.with_one_bit_flipped(model.get_weights()[2]))
        with guard_warnings() as drift:
            fit(model, hvd.rank(), 2, steps=faults.STEPS_TO_NOTICE)
        inputs, targets = regression.data(hvd.rank(), 2, 1)
        with guard_warnings() as nan:
            model.fit(inputs, targets * (np.nan if hvd.rank() == 1 else 1), verbose=0)
        return drift, nan

    drift, nan = zip_strict(*on_ranks(use))
    faults.assert_drift(drift, "(variable 2)")
    faults.assert_nan_source(nan, 104, "")
