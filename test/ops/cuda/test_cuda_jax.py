"""JAX on a real GPU with TEST_DEVICE=cuda, as in scripts/gpu, and otherwise on the mocks."""

import functools
import os
import signal
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental.layout import Format, Layout

import mock_xla_cuda
import regression
import roundel.jax as hvd
from faults import STEPS_TO_NOTICE, assert_drift, assert_nan_source, with_one_bit_flipped
from gpus import IS_REAL, own_ordinal
from jobs import ROOT, Job, guard_warnings, raised
from roundel import _native

MODES = {"eager": lambda function: function, "jit": jax.jit}
in_each_mode = pytest.mark.parametrize("mode", MODES)
on_mocks_only = pytest.mark.skipif(IS_REAL, reason="it looks inside the mocks")

pytestmark = pytest.mark.skipif(not _native.nccl_built(), reason="this build has no NCCL")


VARIABLES = {"KERAS_BACKEND": "jax", "JAX_NUM_CPU_DEVICES": 2} | (
    {
        "JAX_PLATFORMS": "cuda,cpu",
        "JAX_DEFAULT_MATMUL_PRECISION": "highest",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    if IS_REAL
    else {"JAX_PLATFORMS": "cpu", "LD_LIBRARY_PATH": ROOT / "build/release/mocks"}
)


def select_gpu():
    if IS_REAL:
        jax.config.update("jax_cuda_visible_devices", str(own_ordinal()))
    else:
        mock_xla_cuda.install_for_jax(own_ordinal())


@pytest.fixture
def on_ranks(shared_job):
    run = functools.partial(shared_job, **VARIABLES)
    run(select_gpu)
    return run


def lists(tree):
    return jax.tree.map(lambda leaf: leaf.tolist(), tree)


def finished(mode, function, *arguments):
    with hvd.synchronized():
        return MODES[mode](function)(*arguments)


def on_cpu(tree):
    """The mocks take the first CPU device for the GPU."""
    return jax.device_put(tree, jax.devices("cpu")[1])


def test_the_lowering_for_cuda_is_the_cpu_s(on_ranks):
    def use():
        optimizer = hvd.DistributedOptimizer(optax.sgd(0.1), compression=hvd.Compression.fp16)

        def step(x):
            return optimizer.update(hvd.allgather(x), optimizer.init(x))[0]

        traced = jax.jit(step).trace(jnp.ones(3))
        return [traced.lower(lowering_platforms=(each,)).as_text() for each in ("cuda", "cpu")]

    for cuda, cpu in on_ranks(use):
        assert cuda == cpu
        gather, reduce = (line for line in cuda.splitlines() if "@roundel_" in line)
        assert gather.endswith("tensor<3xf32>) -> (!stablehlo.token, tensor<6xf32>)")
        assert reduce.endswith("tensor<6xf16>) -> (!stablehlo.token, tensor<6xf16>)")


@pytest.mark.parametrize("modes", [("jit", "jit"), ("eager", "eager"), ("jit", "eager")], ids=str)
def test_every_collective_gives_what_it_does_on_the_cpu(on_ranks, modes):
    def program(tree):
        rows = {name: each for name, each in tree.items() if each.ndim}
        hvd.barrier()
        if hvd.rank() == 0:
            hvd.send(tree, 1)
        return [
            tree if hvd.rank() == 0 else hvd.recv(tree, 0),
            hvd.allreduce(tree, op=hvd.Sum),
            hvd.allreduce(tree["float32"], prescale_factor=3, timeout=100),
            hvd.broadcast(tree, 1),
            hvd.allgather(rows),
            hvd.reducescatter(rows, op=hvd.Sum),
            hvd.alltoall(tree["float32"][1:]),
        ]

    def use():
        values = np.arange(15).reshape(5, 3) + 20 * hvd.rank()
        # NCCL cannot add int16.
        tree = {name: values.astype(name) for name in ("float32", "bfloat16", "int16", "int32")}
        tree |= {"empty": np.zeros((0, 2), "f"), "one": np.float32(1), "two": np.float32(2)}
        launches = IS_REAL or mock_xla_cuda.gpu().nccl_launches()
        expected = lists(program(on_cpu(tree)))
        assert IS_REAL or mock_xla_cuda.gpu().nccl_launches() == launches
        results = finished(modes[hvd.rank()], program, jax.device_put(tree))
        assert IS_REAL or mock_xla_cuda.gpu().nccl_launches() > launches
        assert {each.device for each in jax.tree.leaves(results)} == {jax.devices()[0]}
        assert lists(results) == expected

    on_ranks(use)


def test_eager_calls_take_uneven_rows_any_layout_and_64_bits(on_ranks):
    def use():
        own = jnp.arange(hvd.rank() + 1.0)
        assert lists(hvd.allgather(own)) == [0, 0, 1]
        raised(hvd.MismatchError, finished, "jit", hvd.allgather, own, match="rows, but 3 came")
        with jax.enable_x64():
            assert lists(hvd.allgather(jnp.array([2**40]))) == [2**40] * 2

        table = jnp.arange(24.0).reshape(2, 3, 4)
        turned = jax.device_put(table, Format(Layout((1, 2, 0)), table.sharding))
        assert turned.format.layout.major_to_minor == (1, 2, 0)
        assert lists(hvd.allreduce(turned if hvd.rank() else table)) == lists(table)

        hvd.store.set("from a GPU", table)
        assert lists(hvd.store.get("from a GPU")) == lists(table)
        return lists(hvd.alltoall(own, [hvd.rank(), 1]))

    assert on_ranks(use) == [([0], [0, 1]), ([0, 1], [1, 1])]


@on_mocks_only
def test_an_eager_call_returns_only_once_the_gpu_has_written_its_result(on_ranks):
    def use():
        hold, ones = mock_xla_cuda.gpu().set_holds_default_stream, jnp.ones(2)
        hvd.allreduce(ones)
        hold(True)
        threading.Timer(0.2, hold, [False]).start()
        return lists(hvd.allreduce(ones))

    assert on_ranks(use) == [[1, 1]] * 2


def test_committed_arrays_choose_the_device_of_an_eager_call(on_ranks):
    def use():
        free = jnp.ones(2)
        cpu, gpu = on_cpu(free), jax.device_put(free, free.device)
        assert not hvd.allreduce(free).committed
        assert hvd.allreduce(gpu).committed
        assert lists(hvd.allreduce([free, cpu], op=hvd.Sum)) == [[2, 2]] * 2
        raised(ValueError, hvd.allreduce, [gpu, cpu], match="on the same device")
        raised(hvd.MismatchError, hvd.allreduce, [gpu, cpu][hvd.rank()], match="devices differ")

    on_ranks(use)


@in_each_mode
def test_a_mismatch_and_a_timeout_leave_the_job_working(on_ranks, mode):
    def use():
        own = jnp.ones(2 + hvd.rank())
        raised(hvd.MismatchError, finished, mode, hvd.allreduce, own, match="shapes differ")
        if hvd.rank() == 0:
            wait = functools.partial(hvd.allreduce, name="late", timeout=0.1)
            assert raised(hvd.CollectiveTimeoutError, finished, mode, wait, own).ranks == [1]
        hvd.reset()
        return float(finished(mode, jax.grad(lambda x: hvd.allreduce(x * x, op=hvd.Sum)), 3.0))

    assert on_ranks(use) == [12, 12]


def loss(weights, inputs, targets):
    first, bias, second, offset = weights
    return ((jnp.tanh(inputs @ first + bias) @ second + offset - targets) ** 2).mean()


def test_training_equals_one_process_however_each_rank_runs_its_reductions(on_ranks):
    def train(optimizer, weights, rank, size):
        # The update is always compiled, because eager arithmetic rounds in another way.
        gradient = jax.jit(jax.grad(loss))
        descend = jax.jit(functools.partial(jax.tree.map, lambda w, g: w - g / 8), donate_argnums=0)
        state, compiled = optimizer.init(weights), jax.jit(optimizer.update, donate_argnums=0)
        for number, batch in enumerate(regression.batches(rank, size)):
            if rank == 1 and number == 10:
                compiled = jax.jit(lambda *arguments: optimizer.update(*arguments))
            reduce = optimizer.update if rank == 1 and number in (1, 20, 21) else compiled
            weights = descend(weights, reduce(gradient(weights, *batch), state, weights)[0])
        return list(map(np.asarray, weights))

    def use():
        start = hvd.broadcast_parameters(regression.weights(hvd.rank()))
        together = train(hvd.DistributedOptimizer(optax.identity()), start, hvd.rank(), 2)
        return together, train(optax.identity(), jax.device_put(regression.weights(0)), 0, 1)

    regression.assert_equal_one_process(on_ranks(use))


def test_a_rank_may_join_once_the_buckets_have_plans(on_ranks):
    def use():
        optimizer = hvd.DistributedOptimizer(optax.identity(), compression=hvd.Compression.bf16)
        gradients = [jnp.full(5, 4.001), jnp.full(3, 8.0), jnp.full(1, 2.0)]
        update = jax.jit(lambda: optimizer.update(gradients, ())[0])
        means = [lists(update())[0][0] for _ in range(8 - 2 * hvd.rank())]
        hvd.join()
        return means, lists(update())

    again = [[4] * 5, [8] * 3, [2]]
    assert on_ranks(use) == [([4] * 6 + [2] * 2, again), ([4] * 6, again)]


@on_mocks_only
def test_a_steady_step_launches_plans_and_never_waits_for_the_gpu(on_ranks):
    def use():
        gpu = mock_xla_cuda.gpu()
        optimizer = hvd.DistributedOptimizer(optax.inject_hyperparams(optax.sgd)(learning_rate=1))
        params = {"a": jnp.zeros(1000), "b": jnp.zeros(7, jnp.bfloat16)}

        @jax.jit
        def step(params, state):
            gradients = jax.tree.map(lambda each: jnp.full_like(each, 2 * hvd.rank()), params)
            updates, state = optimizer.update(gradients, state, params)
            return optax.apply_updates(params, updates), state, hvd.allgather(params["a"][:1])

        def plan_launches_in(steps):
            nonlocal params, state, gathered
            before = gpu.plan_launches()
            with hvd.synchronized():
                for _ in range(steps):
                    params, state, gathered = step(params, state)
            return gpu.plan_launches() - before

        state, gathered = optimizer.init(params), None
        plan_launches_in(3)
        gpu.set_holds_stream(True)
        launches = plan_launches_in(10)
        gpu.set_holds_stream(False)
        return launches, {*lists(params["a"]), *lists(params["b"])}, lists(gathered)

    assert on_ranks(use) == [(10, {-13}, [-12, -12])] * 2


def warnings_of(plain, steps):
    """Each step is a pair of parameters and gradients. A GPU's faults are reported some late."""
    optimizer = hvd.DistributedOptimizer(plain)
    update, state = jax.jit(optimizer.update), optimizer.init(steps[0][0])
    with guard_warnings() as messages, hvd.synchronized():
        for params, gradients in [*steps, *steps[-1:] * STEPS_TO_NOTICE]:
            _, state = update(gradients, state, params)
    return messages


SAME = {"bias": np.ones(3, "f"), "kernel": np.ones((30, 3), "f")}


def test_one_flipped_bit_is_named(on_ranks):
    def use():
        own = SAME | {"kernel": with_one_bit_flipped(SAME["kernel"])} if hvd.rank() else SAME
        return warnings_of(optax.identity(), [(SAME, SAME)] * 5 + [(own, SAME)])

    assert_drift(on_ranks(use), "kernel")


def test_learning_rates_that_differ_are_named(on_ranks):
    def use():
        plain = optax.inject_hyperparams(optax.sgd)(learning_rate=0.5 / (1 + hvd.rank()))
        return warnings_of(plain, [(SAME, SAME)])

    assert_drift(on_ranks(use), "learning rates")


def test_the_source_of_a_nan_is_named(on_ranks):
    def use():
        bad = SAME | {"kernel": np.full((30, 3), np.nan if hvd.rank() else 0, "f")}
        return warnings_of(optax.identity(), [(SAME, SAME)] * 5 + [(SAME, bad), (SAME, SAME)])

    assert_nan_source(on_ranks(use), 6, "kernel")


@pytest.mark.long
def test_keras_equals_one_process(on_ranks):
    def use():
        import keras

        import roundel.keras

        def fit(wrap, callbacks, rank, size):
            layers = [keras.layers.Dense(6, "tanh"), keras.layers.Dense(2)]
            model = keras.Sequential([keras.Input([4]), *layers])
            model.set_weights(regression.weights(rank))
            model.compile(wrap(keras.optimizers.SGD(0.05, momentum=0.9)), "mse", jit_compile=True)
            data, rows = regression.data(rank, size), regression.BATCH // size
            model.fit(*data, rows, shuffle=False, verbose=0, callbacks=callbacks)
            return model.get_weights()

        broadcast = roundel.keras.callbacks.BroadcastGlobalVariablesCallback(0)
        together = fit(roundel.keras.DistributedOptimizer, [broadcast], hvd.rank(), 2)
        return together, fit(lambda plain: plain, [], 0, 1)

    regression.assert_equal_one_process(on_ranks(use))


@pytest.mark.long
def test_a_rank_that_dies_in_steady_steps_is_named():
    def use():
        optimizer = hvd.DistributedOptimizer(optax.identity())
        update = jax.jit(lambda: optimizer.update(jnp.ones(1000), ())[0])

        def train():
            for number in range(1000):
                if hvd.rank() == 1 and number == 10:
                    os.kill(os.getpid(), signal.SIGKILL)
                update()

        return raised(hvd.PeerError, finished, "eager", train, match="rank 1").ranks

    with Job(2, **VARIABLES) as job:
        job.run(select_gpu)
        job.start(use)
        assert job.results([0]) == [[1]]
