"""TensorFlow's collectives, in eager mode, in functions and in sessions."""

import functools
import os
import signal
import threading
import time

import numpy as np
import pytest
import tensorflow as tf

import roundel.tensorflow as hvd
from jobs import Job, raised
from tensorflow_modes import MODES, SETTINGS, evaluate, session

errors = tf.errors
in_each_mode = pytest.mark.parametrize("mode", MODES)
also_compiled = pytest.mark.parametrize("mode", [*MODES, "xla"])
in_each_graph = pytest.mark.parametrize("mode", MODES[1:])
NAMES = "int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64"


@pytest.fixture
def on_ranks(shared_job):
    return functools.partial(shared_job, size=3, **SETTINGS)


def still_works(mode):
    assert evaluate(mode, lambda: hvd.allreduce(hvd.rank(), op=hvd.Sum)) == 3


def test_objects_reach_a_set_eagerly_and_with_a_session(on_ranks):
    def use():
        rank = hvd.rank()

        def exchange(**options):
            assert hvd.broadcast_object({"r": rank} if rank == 2 else None, 2, **options) == {
                "r": 2
            }
            send = hvd.broadcast_object_fn(1, **options)
            assert [send([rank] * length) for length in (1, 500)] == [[1], [1] * 500]
            return hvd.allgather_object("x" * rank, **options)

        pair = hvd.add_process_set([1, 2])
        with session() as opened:
            opened.graph.finalize()
            assert exchange(session=opened) == ["", "x", "xx"]
            assert rank == 0 or exchange(session=opened, process_set=pair) == ["x", "xx"]
        assert exchange() == ["", "x", "xx"]
        assert rank == 0 or exchange(process_set=pair) == ["x", "xx"]
        raised(errors.InvalidArgumentError, hvd.broadcast_object, 1, 0, process_set=pair)
        hvd.remove_process_set(pair)

    on_ranks(use)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("kind", ["eager", "function", "resource", "reference"])
def test_variables_get_the_values_of_a_sets_root(on_ranks, kind, inplace):
    def use():
        rank = hvd.rank()
        pair = hvd.add_process_set([0, 2])
        # The large one makes for several operations.
        values = [np.float32(rank), np.full(5 << 20, rank, np.int32), np.array([rank == 2])]

        def send(variables):
            if pair.included():
                return hvd.broadcast_variables(variables, 2, process_set=pair, inplace=inplace)
            return tf.no_op()

        if kind in ("eager", "function"):
            variables = [tf.Variable(value) for value in values]
            (send if kind == "eager" else tf.function(lambda v: send(v) and None))(variables)
            results = [variable.numpy() for variable in variables]
        else:
            with session() as opened:
                variables = [
                    tf.compat.v1.Variable(value, use_resource=kind == "resource")
                    for value in values
                ]
                op = send(iter(variables))
                opened.run(tf.compat.v1.global_variables_initializer())
                opened.run(op)
                results = opened.run(variables)
        hvd.remove_process_set(pair)
        return [np.unique(result).tolist() for result in results]

    assert on_ranks(use) == [[[2], [2], [True]], [[1], [1], [False]], [[2], [2], [True]]]


def test_what_a_broadcast_of_variables_refuses(on_ranks):
    def use():
        raised(TypeError, hvd.broadcast_variables, tf.Variable([1, 2]), 0, match="not one")
        raised(TypeError, hvd.broadcast_variables, [tf.constant(1)], 0, match="a variable")
        raised(RuntimeError, hvd.broadcast_global_variables, 0, match="eager")
        assert hvd.broadcast_([tf.Variable(hvd.rank())], 1)[0].numpy() == 1
        with session():
            mixed = [tf.compat.v1.Variable(1, use_resource=each) for each in (False, True)]
            raised(ValueError, hvd.broadcast_, mixed, 0, match="not both")

    on_ranks(use)


@in_each_mode
def test_each_collective_gives_its_values(on_ranks, mode):
    def program():
        rank = hvd.rank()
        rows = tf.fill([rank + 1, 2], float(rank))
        thirds = tf.constant(1 / 3, tf.float64)
        return {
            "average": hvd.allreduce([rank, 2.0 * rank]),
            "ops": [hvd.allreduce(rank + 1, op=op) for op in (hvd.Min, hvd.Max, hvd.Product)],
            "scaled": hvd.allreduce(thirds, op=hvd.Sum, prescale_factor=0.1, postscale_factor=10),
            "half": hvd.allreduce(2049.0, compression=hvd.Compression.fp16),
            "group": hvd.grouped_allreduce([rank, [1.0, 2.0]], op=hvd.Sum),
            "nothing": hvd.grouped_allreduce([]),
            "allgather": hvd.grouped_allgather([rows[:, 0], rows[:0]]),
            "broadcast": hvd.broadcast([rank == 1], 1),
            "alltoall": hvd.alltoall(tf.range(3) + 10 * rank),
            "splits": hvd.alltoall(tf.range(4) + 10 * rank, [0, 2, 1]),
            "reducescatter": hvd.reducescatter(tf.range(4.0) * rank),
            "scatters": hvd.grouped_reducescatter([tf.range(3), tf.range(1)], op=hvd.Sum),
            "place": [hvd.rank_op(), hvd.size_op(), hvd.local_rank_op(), hvd.local_size_op()],
            "included": hvd.process_set_included_op(),
        }

    for rank, results in enumerate(on_ranks(evaluate, mode, program)):
        assert results == {
            "average": [1, 2],
            "ops": [1, 3, 6],
            "scaled": pytest.approx(1, abs=1e-15),
            "half": 2048,
            "group": [3, [3, 6]],
            "nothing": [],
            "allgather": [[0, 1, 1, 2, 2, 2], []],
            "broadcast": [True],
            "alltoall": [rank, 10 + rank, 20 + rank],
            "splits": [([], [0] * 3), ([0, 1, 10, 11, 20, 21], [2] * 3), ([2, 12, 22], [1] * 3)][
                rank
            ],
            "reducescatter": [[0, 1], [2], [3]][rank],
            "scatters": [[3 * rank], [0] if rank == 0 else []],
            "place": [rank, 3, rank, 3],
            "included": 1,
        }


def test_every_dtype_is_kept(on_ranks):
    def use():
        for name in f"{NAMES} complex64 complex128".split():
            own = tf.constant(np.array([hvd.rank(), 5], tf.as_dtype(name).as_numpy_dtype))
            total, rows = hvd.allreduce(own, op=hvd.Sum), hvd.allgather(own)
            assert (total.dtype.name, total.numpy().tolist()) == (name, [3, 15])
            assert (rows.dtype.name, rows.numpy().tolist()) == (name, [0, 5, 1, 5, 2, 5])
            assert own.numpy().tolist() == [hvd.rank(), 5]
        raised(errors.InvalidArgumentError, hvd.allgather, ["text"], match="string")

    on_ranks(use)


def test_graphs_know_the_shapes():
    with tf.Graph().as_default():
        known, unknown = tf.zeros([6, 2]), tf.compat.v1.placeholder(tf.float32)
        outputs = [
            hvd.allreduce(known),
            hvd.broadcast(known, 0),
            hvd.allgather(known),
            hvd.reducescatter(known),
            *hvd.alltoall(known, [6]),
            hvd.join(),
            hvd.size_op(),
        ]
        shapes = [[6, 2], [6, 2], [None, 2], [None, 2], [None, 2], [None], [], []]
        assert [output.shape.as_list() for output in outputs] == shapes
        assert hvd.allgather(unknown).shape.rank is None


@in_each_mode
def test_gradients_are_horovods(on_ranks, mode):
    def program():
        rank = hvd.rank()

        def gradient(function, rows=3):
            x = tf.ones([rows])
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = function(x)
                loss = tf.reduce_sum(
                    y * (tf.range(1.0, tf.cast(tf.size(y) + 1, tf.float32)) + rank)
                )
            return tape.gradient(loss, x)

        return [
            gradient(lambda x: hvd.allreduce(x, op=hvd.Sum, prescale_factor=2)),
            gradient(lambda x: hvd.grouped_allreduce([[1], x, x * 5])[1]),
            gradient(hvd.allgather, rank),
            gradient(lambda x: hvd.broadcast(x, 1)),
            gradient(lambda x: hvd.alltoall(x, [2, 0, 1])[0], 4),
            gradient(lambda x: hvd.reducescatter(x, op=hvd.Sum, postscale_factor=2)),
        ]

    for rank, results in enumerate(on_ranks(evaluate, mode, program)):
        assert results == [
            [12, 18, 24],
            [2, 3, 4],
            [[], [2], [3, 4]][rank],
            [2, 3, 4] if rank == 1 else [0, 0, 0],
            [2 * rank + 1, 2 * rank + 2, rank + 3, 0],
            [6, 12, 18],
        ]


@also_compiled
def test_slices_stay_sparse_also_in_a_group(on_ranks, mode):
    def program():
        slices = tf.IndexedSlices(tf.constant([[3.0]]), tf.constant([hvd.rank() % 2]), [4, 1])
        raised(NotImplementedError, hvd.allreduce, slices, op=hvd.Max)
        raised(NotImplementedError, hvd.allreduce, slices, prescale_factor=2)
        dense, sparse = hvd.grouped_allreduce([6.0, slices])
        return dense, sparse.values, sparse.indices

    assert on_ranks(evaluate, mode, program) == [(6, [[1], [1], [1]], [0, 1, 0])] * 3


def test_a_collective_runs_on_a_rank_that_does_not_use_its_result(on_ranks):
    def program():
        # They are constant and alike, too, which invites folding and merging.
        results = [hvd.allreduce(tf.constant(1), op=hvd.Sum) for _ in range(2)]
        return results if hvd.rank() == 0 else []

    assert on_ranks(evaluate, "function", program) == [[3, 3], [], []]


@in_each_graph
def test_independent_branches_finish_on_one_thread_in_any_order(on_ranks, mode):
    def program():
        results = {}
        for index in np.random.default_rng(hvd.rank()).permutation(20):
            with tf.name_scope(f"rank{hvd.rank()}"):
                first = hvd.allreduce(index, name=f"first {index}", op=hvd.Sum)
                results[int(index)] = hvd.allreduce(first, name=f"second {index}", op=hvd.Sum)
        return results

    assert on_ranks(evaluate, mode, program) == [{index: 9 * index for index in range(20)}] * 3


def test_a_name_pairs_across_modes_and_retracing(on_ranks):
    def use():
        def total(value):
            return hvd.allreduce(value, name="total", op=hvd.Sum)

        traced = tf.function(total)
        for step in range(3):
            # A Python number is traced each time.
            ways = [traced, lambda v: evaluate("session", lambda: total(v)), total]
            assert int(ways[hvd.rank()](step)) == 3 * step
        scoped = hvd.allreduce(1, name=f"{hvd.rank()}/leaf", op=hvd.Sum, ignore_name_scope=True)
        assert scoped == 3

    on_ranks(use)


@in_each_graph
def test_a_graph_may_repeat_a_name_and_have_collectives_in_control_flow(on_ranks, mode):
    def program():
        total = functools.partial(hvd.allreduce, op=hvd.Sum)
        nested = tf.function(total)
        _, looped = tf.while_loop(lambda i, _: i < 4, lambda i, x: (i + 1, total(x)), (0, 1))
        either = tf.cond(
            hvd.rank_op() < 1, lambda: total(1, name="either"), lambda: total(2, name="either")
        )
        repeats = [total(value, name="same") for value in range(5)]
        return repeats, looped, either, [nested(tf.constant(value)) for value in range(2)]

    assert on_ranks(evaluate, mode, program) == [([0, 3, 6, 9, 12], 81, 5, [0, 3])] * 3


@also_compiled
def test_a_rank_that_has_joined_counts_as_zero(on_ranks, mode):
    def use():
        def steps():
            return [hvd.allreduce(1, op=hvd.Sum, name=f"step {i}") for i in range(hvd.rank() + 1)]

        if mode == "session":
            totals, last = evaluate(mode, steps), evaluate(mode, hvd.join)
        else:
            totals, last = evaluate(mode, lambda: (steps(), hvd.join()))
        assert len(set(hvd.allgather_object(last))) == 1
        return totals

    assert on_ranks(use) == [[3], [3, 2], [3, 2, 1]]


@also_compiled
def test_a_barrier_waits_for_the_last_rank(on_ranks, mode, tmp_path):
    def program():
        op = hvd.barrier()
        with tf.control_dependencies([op] if mode == "session" else []):
            return tf.constant(0)

    def use():
        if hvd.rank() == 2:
            time.sleep(0.3)
            (tmp_path / "arrived").touch()
        evaluate(mode, program)
        return (tmp_path / "arrived").exists()

    assert on_ranks(use) == [True] * 3


@in_each_mode
def test_disagreements_name_ranks_and_tensor_and_leave_the_job_usable(on_ranks, mode):
    def use():
        rank = hvd.rank()
        shapes = r'allreduce "w": shapes differ: ranks 0-1 gave \[2\], rank 2 \(.*\) gave \[3\]'
        mismatch = functools.partial(raised, errors.FailedPreconditionError, evaluate, mode)
        mismatch(lambda: hvd.allreduce(tf.ones(2 + rank // 2), name="w"), match=shapes)
        mismatch(lambda: hvd.broadcast(1, rank // 2 * 2, name="b"), match='"b": root.* rank 2')
        refused = functools.partial(raised, errors.InvalidArgumentError, evaluate, mode)
        refused(lambda: hvd.broadcast(1, 7), match="root_rank 7 is not in")
        refused(lambda: hvd.alltoall([1, 2], [1, 1, 1]), match="add up to more")
        raised(errors.AbortedError, hvd.reducescatter, [1], op=hvd.Max)
        raised(ValueError, hvd.allgather, [1], process_set=hvd.ProcessSet([0]), match="registered")
        raised(errors.FailedPreconditionError, hvd.broadcast_object, 1, rank, match="root")
        still_works(mode)

    on_ranks(use)


def test_a_failed_function_leaves_no_rank_a_call_behind(on_ranks):
    def use():
        @tf.function
        def step(length, value):
            failing = hvd.allreduce(tf.ones([length]), name="failing")
            if hvd.rank() == 1:  # It is still on its way to the second when the first fails.
                _, value = tf.while_loop(
                    lambda i, _: i < 50_000, lambda i, v: (i + 1, v), (0, value)
                )
            return failing, hvd.allreduce(value, name="innocent", op=hvd.Sum)

        raised(errors.FailedPreconditionError, step, tf.constant(hvd.rank()), tf.constant(1))
        return int(step(tf.constant(1), tf.constant(10))[1])

    assert on_ranks(use) == [30] * 3


@in_each_mode
def test_a_timeout_names_the_late_rank_and_ends_the_whole_graph(on_ranks, mode):
    def use():
        def program():
            return hvd.allreduce(1, name="late", timeout=0.2), hvd.allreduce(1, name="patient")

        if hvd.rank() == 2:
            for rank in range(2):
                hvd.store.get(f"{mode} gave up {rank}")
        raised(errors.DeadlineExceededError, evaluate, mode, program, match="rank 2")
        hvd.store.set(f"{mode} gave up {hvd.rank()}", 1)
        assert evaluate(mode, lambda: hvd.allreduce(1, name="patient")) == 1

    on_ranks(use)


def test_functions_that_wait_for_each_other_get_both_names(on_ranks):
    def use():
        def program():
            return hvd.allreduce(1, name="odd" if hvd.rank() == 1 else "even")

        error = raised(errors.FailedPreconditionError, evaluate, "function", program)
        assert all(word in str(error) for word in ("deadlock", '"odd"', '"even"'))
        still_works("function")

    on_ranks(use)


@pytest.mark.long
def test_a_function_that_waits_for_slow_input_is_no_deadlock(on_ranks):
    def read_slowly():
        time.sleep((SETTINGS["ROUNDEL_DEADLOCK_TIMEOUT"] + 2) * (hvd.rank() == 1))
        return 1

    def program():
        if hvd.rank() == 0:
            return hvd.allreduce(hvd.allreduce(1, name="read"), name="next")
        late = tf.reshape(tf.py_function(read_slowly, [], tf.int32), [])
        return hvd.allreduce(1, name="next") * hvd.allreduce(late, name="read")

    assert on_ranks(evaluate, "function", program) == [1] * 3


@in_each_mode
def test_an_abort_fails_a_pending_op(on_ranks, mode):
    def use():
        if hvd.rank() == 0:
            threading.Timer(0.3, hvd.abort, ["enough"]).start()
        program = functools.partial(hvd.allreduce, 1, name=f"only on {hvd.rank()}")
        raised(errors.AbortedError, evaluate, mode, program, match="rank 0 .*enough")
        hvd.reset()
        still_works(mode)

    on_ranks(use)


@also_compiled
def test_send_and_recv_pair_by_name_and_peer(on_ranks, mode):
    def program():
        if hvd.rank() > 0:
            return hvd.recv(tf.zeros([2]), 0, name="share")
        sent = [hvd.send([peer, 0.5], peer, name="share") for peer in (1, 2)]
        with tf.control_dependencies([op for op in sent if op is not None]):
            return tf.identity([0.0])

    results = on_ranks(lambda: np.asarray(evaluate(mode, program)).tolist())
    assert results == [[0], [1, 0.5], [2, 0.5]]


def test_sends_without_a_name_keep_their_order_between_eager_mode_and_functions(on_ranks):
    def program():
        if hvd.rank() == 2:
            return [hvd.recv(tf.zeros([count]), peer) for peer in (1, 0) for count in range(1, 6)]
        for count in range(1, 6):
            hvd.send(tf.fill([count], float(hvd.rank())), 2)
        return []

    def use():
        with session():
            raised(ValueError, hvd.send, 1, 0, match="send needs a name")
        received = tf.function(program)() if hvd.rank() else program()
        return [float(tf.reduce_sum(each)) for each in received]

    assert on_ranks(use) == [[], [], [1, 2, 3, 4, 5, 0, 0, 0, 0, 0]]


def test_ctrl_c_interrupts_an_eager_op(on_ranks):
    def use():
        if hvd.rank() == 0:
            threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
            raised(KeyboardInterrupt, hvd.allgather, [1], name="alone")
        hvd.reset()

    on_ranks(use)


def test_ops_before_init():
    raised(ValueError, hvd.allreduce, 1, match="init")
    raised(errors.FailedPreconditionError, hvd.allgather, [1], match="call init")
    raised(errors.FailedPreconditionError, tf.function(hvd.size_op), match="call init")


@pytest.mark.long
def test_a_later_version_is_warned_of_and_works_and_a_dead_rank_is_named():
    def start():
        tf.__version__ = "2.99.0"
        with pytest.warns(UserWarning, match="untested on TensorFlow 2.99.0"):
            import roundel.tensorflow as late
        late.init()
        for mode in MODES:
            assert evaluate(mode, lambda: late.allreduce(1, op=late.Sum)) == 2

    def survive():
        program = functools.partial(hvd.allreduce, 1, name="w")
        raised(errors.UnknownError, evaluate, "function", program, match='"w": rank 1 .* died')

    with Job(2, init=False) as job:
        job.run(start)
        job.signal(1, signal.SIGKILL)
        job.run(survive, ranks=[0])
