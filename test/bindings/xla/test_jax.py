"""JAX's collectives, eagerly and under its transformations. Only the ranks start a back end."""

import functools
import os
import signal
import sys
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import derivatives
import regression
import roundel.jax as hvd
from jobs import ROOT, Job, raised, run
from roundel._native import DTYPE_NAMES

MODES = {"eager": lambda function: function, "jit": jax.jit}
in_each_mode = pytest.mark.parametrize("mode", MODES)


@pytest.fixture
def on_ranks(shared_job):
    return functools.partial(shared_job, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=2)


def lists(tree):
    return jax.tree.map(lambda leaf: leaf.tolist(), tree)


def finished(mode, function, *arguments):
    with hvd.synchronized():
        return MODES[mode](function)(*arguments)


def still_works():
    for mode in MODES:
        assert finished(mode, lambda x: hvd.allreduce(x, op=hvd.Sum), hvd.rank() + 1) == 3


def slowly(x):
    """So much work that XLA runs the program on a thread of its own."""
    square = jnp.full((200, 200), x)
    return x + 0 * (square @ square).sum()


def test_our_declarations_agree_with_xla_s_header():
    check = ROOT / "test/bindings/xla/xla_api_check.cc"
    run("c++", "-std=c++20", "-fsyntax-only", f"-I{ROOT}", f"-I{jax.ffi.include_dir()}", check)


@in_each_mode
def test_each_collective_takes_a_pytree(on_ranks, mode):
    def program(x):
        tree = {"rows": x, "more": (x[:2, None] * jnp.ones(2), None)}
        hvd.barrier()
        return [
            hvd.allreduce({"x": x, "number": hvd.rank() * 1.0, "empty": x[:0], "none": []}),
            hvd.allreduce(x, op=hvd.Sum, prescale_factor=2, postscale_factor=0.25),
            hvd.allreduce(x, op=hvd.Max),
            hvd.allgather(tree),
            hvd.broadcast(tree, 1),
            hvd.reducescatter(tree, op=hvd.Sum),
            hvd.alltoall(x[:2]),
            hvd.allreduce({}),
        ]

    def use():
        return lists(finished(mode, program, jnp.arange(3.0) + 10 * hvd.rank()))

    for rank, results in enumerate(on_ranks(use)):
        assert results == [
            {"x": [5, 6, 7], "number": 0.5, "empty": [], "none": []},
            [5, 6, 7],
            [10, 11, 12],
            {"rows": [0, 1, 2, 10, 11, 12], "more": ([[0, 0], [1, 1], [10, 10], [11, 11]], None)},
            {"rows": [10, 11, 12], "more": ([[10, 10], [11, 11]], None)},
            {"rows": [[10, 12], [14]][rank], "more": ([[10 + 2 * rank] * 2], None)},
            [rank, 10 + rank],
            {},
        ]


@in_each_mode
def test_every_dtype_random_keys_and_compression(on_ranks, mode):
    def use():
        with jax.enable_x64():
            # float8_e8m0fnu has no zero, and bool no two.
            first = {name: int(name == "float8_e8m0fnu") for name in DTYPE_NAMES}
            own = {name: np.array([n + hvd.rank(), 1], name) for name, n in first.items()}
            for name, each in finished(mode, hvd.allgather, own).items():
                assert (each.dtype.name, each.tolist()) == (
                    name,
                    [first[name], 1, first[name] + 1, 1],
                )
        key = finished(mode, hvd.broadcast_parameters, jax.random.key(hvd.rank()))
        assert key == jax.random.key(0)
        squeeze = functools.partial(hvd.allreduce, compression=hvd.Compression.bf16, op=hvd.Sum)
        rounded, exact = finished(mode, squeeze, (1.001, 1001))
        assert (rounded.dtype, rounded, exact) == (jnp.float32, 2, 2002)

    on_ranks(use)


def test_uneven_rows_work_eagerly_and_are_named_under_jit(on_ranks):
    def use():
        own = jnp.arange(hvd.rank() + 1.0)
        assert lists(hvd.allgather(own)) == [0, 0, 1]
        gather = functools.partial(hvd.allgather, name="rows")
        expected = f'allgather "rows": rank {hvd.rank()} .* {2 * len(own)} rows, but 3 came'
        raised(hvd.MismatchError, finished, "jit", gather, own, match=expected)
        raised(ValueError, jax.grad(lambda x: gather(x).sum()), own, match="same number of rows")
        raised(TypeError, jax.jit(lambda: hvd.alltoall(own, [0, 1])), match="cannot be traced")
        still_works()
        return lists(hvd.alltoall(own, [hvd.rank(), 1]))

    assert on_ranks(use) == [([0], [0, 1]), ([0, 1], [1, 1])]


# Each with what it is as a function of all ranks' arrays.
LINEAR_MAPS = [
    (lambda x: hvd.allreduce(x, prescale_factor=3), lambda xs: [3 * xs.mean(0)] * 2),
    (hvd.allgather, lambda xs: [jnp.concatenate(xs)] * 2),
    (lambda x: hvd.broadcast(x, 1), lambda xs: [xs[1]] * 2),
    (lambda x: hvd.reducescatter(x[:3]), lambda xs: [xs.mean(0)[:2], xs.mean(0)[2:3]]),
    (hvd.alltoall, lambda xs: [xs[:, :2].reshape(4, 2), xs[:, 2:].reshape(4, 2)]),
]


@pytest.mark.parametrize("dtype", derivatives.TOLERANCES)
@in_each_mode
@pytest.mark.long
def test_gradients_equal_finite_differences(on_ranks, mode, dtype):
    def gradient_of(call, x, weights):
        def loss(x):
            return (call(x) * jnp.asarray(weights, dtype)).sum().real

        gradient = MODES[mode](jax.grad(loss))(jnp.asarray(x, dtype))
        return np.asarray(gradient).astype(complex), gradient.dtype.name

    def use():
        with jax.enable_x64(dtype in ("float64", "complex128")):
            derivatives.check_all(hvd, dtype, gradient_of, is_exact=True, conjugates=False)

    on_ranks(use, size=3)


def test_gradients_of_max_and_product(on_ranks):
    def use():
        def loss(x):
            return (hvd.allreduce(x, op=hvd.Max) + 10 * hvd.allreduce(x, op=hvd.Product)).sum()

        return jax.jit(jax.grad(loss))(jnp.array([3.0 * hvd.rank(), 2.0])).tolist()

    assert on_ranks(use) == [[60, 41], [2, 41]]


@in_each_mode
def test_derivatives_are_those_of_the_sum_of_all_ranks_losses(on_ranks, mode):
    def use():
        rank = hvd.rank()
        points, directions = np.random.default_rng(0).normal(size=(2, 2, 4, 2)).astype(np.float32)

        def own_loss(x):
            return sum((rank + 1) * (ours(x) ** 3).sum() for ours, _ in LINEAR_MAPS)

        def all_losses(xs):
            outputs = [pair for _, whole in LINEAR_MAPS for pair in enumerate(whole(xs))]
            return sum((rank + 1) * (output**3).sum() for rank, output in outputs)

        def both_orders(loss, x, direction):
            """The gradient, and the Hessian times a direction by both routes."""
            backward_twice = jax.grad(lambda x: (jax.grad(loss)(x) * direction).sum())(x)
            return jnp.stack([*jax.jvp(jax.grad(loss), (x,), (direction,)), backward_twice])

        ours = MODES[mode](functools.partial(both_orders, own_loss))(points[rank], directions[rank])
        expected = jax.jit(functools.partial(both_orders, all_losses))(points, directions)
        np.testing.assert_allclose(ours, expected[:, rank], rtol=1e-4, atol=1e-4)

    on_ranks(use)


def test_gradients_pair_whatever_each_rank_uses_of_a_pytree(on_ranks):
    def use():
        def loss(x):
            tree = hvd.allreduce([x, 2 * x, jnp.float32(5), hvd.rank()], op=hvd.Sum)
            return tree[hvd.rank()]

        adasum = jax.grad(lambda x: hvd.allreduce(x, op=hvd.Adasum))
        raised(NotImplementedError, adasum, 1.0, match="no gradient")
        return [float(jax.jit(jax.grad(each))(1.0)) for each in (loss, jax.checkpoint(loss))]

    assert on_ranks(use) == [[3, 3]] * 2


def test_loops_branches_and_batches(on_ranks):
    total = functools.partial(hvd.allreduce, op=hvd.Sum)

    def scanned(x):
        return lax.scan(lambda x, _: (total(x), None), x, length=3)[0]

    def program(x):
        table = x * jnp.arange(4.0).reshape(2, 2)
        return [
            jax.value_and_grad(scanned)(x),
            lax.while_loop(lambda x: total(x) < 20, lambda x: 2 * x, x),
            lax.cond(total(x) > 0, total, lambda x: x, x),
            jax.vmap(total, in_axes=1)(table),
            jax.vmap(lambda row: hvd.allgather([row, x[None]]))(table),
        ]

    def use():
        return lists(jax.jit(program)(hvd.rank() + 1.0))

    gathered = [[[0, 1, 0, 2], [2, 3, 4, 6]], [[1, 2], [1, 2]]]
    assert on_ranks(use) == [[(12, 8), x, 3, [[0, 6], [3, 9]], gathered] for x in (8, 16)]


def test_order_is_kept_and_nothing_is_pruned(on_ranks):
    """Unnamed calls pair in order, and each has its own shape, so a slip is a mismatch."""

    def use():
        def program(x):
            # On each rank, other calls have to wait for their argument, and others go unused.
            inputs = [slowly(x + i) if i % 2 == hvd.rank() else x + i for i in range(6)]
            sums = [hvd.allreduce(jnp.full(200 + i, each)) for i, each in enumerate(inputs)]
            return [each[0] for each in sums[hvd.rank() :: 2]]

        compiled = jax.jit(program)
        for step in range(20):
            # Rank 0 compiles what rank 1 runs eagerly, and neither waits.
            results = (program if hvd.rank() and step % 2 else compiled)(1.0)
            assert hvd.allreduce(step) == step
        return lists(results)

    assert on_ranks(use) == [[1, 3, 5], [2, 4, 6]]


@in_each_mode
def test_send_and_recv_pass_a_pytree_there_and_back(on_ranks, mode):
    def there_and_back(x):
        if hvd.rank() == 0:
            hvd.send({"x": x, "count": 3}, 1)
            return x * hvd.recv(x, 1, name="answer")
        got = hvd.recv({"x": x, "count": 0}, 0)
        hvd.send(got["x"] * got["count"], 0, name="answer")
        return got["x"]

    def use():
        def loss(x):
            return jax.vmap(there_and_back)(x).sum()

        own = jnp.array([1.0, 2.0]) * (1 - hvd.rank())
        results = lists([finished(mode, jax.value_and_grad(loss), own), own])
        wrong = functools.partial(hvd.recv, src=0) if hvd.rank() else lambda x: hvd.send(x[1:], 1)
        raised(hvd.MismatchError, finished, mode, wrong, own, match="shapes differ")
        return results

    assert on_ranks(use) == [[(15, [3, 6]), [1, 2]], [(3, [0, 0]), [0, 0]]]


def test_process_sets_objects_store_and_replicas(on_ranks):
    def use():
        rank = hvd.rank()
        alone = hvd.add_process_set([1])
        gather = jax.jit(functools.partial(hvd.allgather, process_set=alone))
        if rank == 1:
            assert lists(gather(jnp.ones(2))) == [1, 1]
        else:
            raised(ValueError, gather, jnp.ones(2), match="rank 0 is not in")
        hvd.remove_process_set(alone)
        raised(ValueError, hvd.allreduce, 1, process_set=alone, match="not registered")

        assert hvd.allgather_object(rank) == [0, 1]
        assert hvd.weighted_mean(jnp.float32(rank), 1 + 2 * rank) == 0.75
        hvd.store.add("jax", jnp.ones(2))
        hvd.barrier()
        stored = hvd.store.get("jax")
        assert (isinstance(stored, jax.Array), stored.tolist()) == (True, [2, 2])

        tree = {"key": jax.random.key(0), "layers": [jnp.ones(2), {"bias": jnp.full(2, rank)}]}
        error = raised(hvd.MismatchError, hvd.check_replicas, tree)
        assert (error.name, error.ranks) == ("layers.1.bias", [1])
        hvd.check_replicas(hvd.broadcast_parameters(tree))

    on_ranks(use)


@in_each_mode
def test_faults_are_roundel_s_own_errors(on_ranks, mode):
    def use():
        rank = hvd.rank()
        unlike = {"a": jnp.ones(1), "b": jnp.ones(2 + rank)}
        reduce = functools.partial(hvd.allreduce, name="pair")
        error = raised(hvd.MismatchError, finished, mode, reduce, unlike, match=r"1 .*gave \[3\]")
        assert (error.name, error.ranks) == ("pair", [0, 1])
        assert {"eager": "leaf ['b']", "jit": "tensor 2 of 2"}[mode] in str(error)
        still_works()

        if rank == 0:
            wait = functools.partial(hvd.allreduce, name="late", timeout=0.1)
            assert raised(hvd.CollectiveTimeoutError, finished, mode, wait, 1).ranks == [1]
        hvd.reset()

        if rank == 0:
            threading.Timer(0.2, hvd.abort, ["enough"]).start()
        alone = functools.partial(hvd.allreduce, name=f"only on {rank}")
        raised(hvd.AbortedError, finished, mode, alone, 1, match="rank 0 .*enough")
        hvd.reset()
        still_works()

    on_ranks(use)


def test_a_failure_that_nobody_reads_is_raised_by_the_next_call(on_ranks):
    def use():
        def program(x):
            return hvd.allreduce(jnp.full(1 + hvd.rank(), slowly(x)), name="unread")

        result = jax.jit(program)(1.0)
        raised(hvd.MismatchError, hvd.barrier, match='"unread": shapes differ')
        raised(jax.errors.JaxRuntimeError, result.block_until_ready, match='"unread": shapes')
        still_works()

    on_ranks(use)


@pytest.mark.parametrize("kind", ["eager", "small program", "large program"])
def test_ctrl_c_ends_a_wait(on_ranks, kind):
    def use():
        def program(x):
            return hvd.allreduce(slowly(x) if kind == "large program" else x, name="alone")

        if hvd.rank() == 0:
            ready = program if kind == "eager" else jax.jit(program).lower(1.0).compile()
            threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
            raised(KeyboardInterrupt, lambda: ready(1.0).block_until_ready())
            hvd.abort("interrupted")
            hvd.store.set(kind, 1)
        hvd.store.get(kind)
        hvd.reset()
        still_works()

    on_ranks(use)


def test_bad_arguments_and_other_devices_are_named(on_ranks):
    def use():
        x = jnp.ones(2)
        for reduce in (hvd.allreduce, lambda tree: jax.jit(lambda: hvd.allreduce(tree))()):
            raised(TypeError, reduce, {"a": [x, "b"]}, match=r"leaf \['a'\]\[1\] must be an array")
            raised(ValueError, reduce, [np.ones(1, jnp.int4)], match=r"\[0\] has dtype int4")
        raised(ValueError, hvd.allreduce, jax.random.key(0), match="has dtype key")
        raised(ValueError, jax.vmap(hvd.allgather), x, match="a scalar, which has no rows")
        raised(TypeError, jax.jit(hvd.broadcast), x, 0, match="rank must be an int that is not")
        raised(ValueError, hvd.barrier, timeout=-1, match="timeout is -1")
        raised(TypeError, hvd.alltoall, [x], match="one array")
        raised(ValueError, finished, "jit", lambda: hvd.broadcast(x, 7), match="7")
        raised(TypeError, hvd.DistributedOptimizer, optax.adam, match="expected an Optax")

        traced = jax.jit(hvd.allreduce).trace(x)
        raised(ValueError, traced.lower, lowering_platforms=("tpu",), match="CUDA, not on tpu")
        second = jax.devices()[1]
        assert hvd.allreduce(jax.device_put(x, second)).device == second
        mesh = jax.sharding.Mesh(jax.devices(), "x")
        spread = jax.device_put(x, jax.NamedSharding(mesh, jax.P("x")))
        raised(ValueError, hvd.allreduce, spread, match="on one CPU or GPU")
        raised(ValueError, jax.jit(hvd.allreduce), spread, match="1 device.*Roundel's collectives")

    on_ranks(use)


def test_optax_clips_the_average_and_equals_one_process(on_ranks):
    def loss(weights, inputs, targets):
        first, bias, second, offset = weights
        return ((jnp.tanh(inputs @ first + bias) @ second + offset - targets) ** 2).mean()

    def train(optimizer, weights, rank, size):
        @functools.partial(jax.jit, donate_argnums=(0, 1))
        def step(weights, state, batch):
            updates, state = optimizer.update(jax.grad(loss)(weights, *batch), state, weights)
            return optax.apply_updates(weights, updates), state

        state = optimizer.init(weights)
        for batch in regression.batches(rank, size):
            weights, state = step(weights, state, batch)
        return list(map(np.asarray, weights))

    def use():
        plain = optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(0.02))
        start = hvd.broadcast_parameters(regression.weights(hvd.rank()))
        together = train(hvd.DistributedOptimizer(plain), start, hvd.rank(), 2)
        return together, train(plain, regression.weights(0), 0, 1)

    regression.assert_equal_one_process(on_ranks(use))


def test_a_rank_that_dies_is_named_under_jit():
    def use():
        step = jax.jit(lambda x: hvd.allreduce(slowly(x), name="step"))
        step(1.0).block_until_ready()
        if hvd.rank() == 1:
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGKILL)
        return raised(hvd.PeerError, finished, "eager", step, 1.0, match="rank 1").ranks

    with Job(2, JAX_PLATFORMS="cpu") as job:
        job.start(use)
        assert job.results([0]) == [[1]]


@pytest.mark.parametrize("ending", ["return", "KeyboardInterrupt"])
def test_only_a_program_that_ends_well_waits_for_its_compiled_collectives(ending):
    program = f"""if True:
        import jax, roundel.jax as hvd
        hvd.init()
        def step(x):
            return hvd.allreduce(x @ x)[0, 0]
        if hvd.rank() == 0:
            jax.jit(step)(jax.numpy.ones((200, 200)))
            hvd.store.set("leaving", 1)
            {"pass" if ending == "return" else "raise KeyboardInterrupt"}
        else:
            hvd.store.get("leaving" if {ending == "return"} else "nothing")
            print(jax.jit(step)(jax.numpy.ones((200, 200))))"""
    done = run("roundelrun", "-np", 2, sys.executable, "-c", program, check=ending == "return")
    assert ("200.0" in done.stdout) == (ending == "return")
    assert "atexit" not in done.stderr
