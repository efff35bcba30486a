"""The interface that all bindings share, seen through NumPy."""

import concurrent.futures
import copy
import pickle
import re
import sys
import threading
import warnings

import numpy as np
import pytest

import roundel.numpy as hvd
from jobs import Job, environment, raised, run


def test_a_process_without_a_launcher_is_a_job_of_one():
    program = """if True:
        import numpy as np, pytest, roundel.numpy as hvd
        assert not hvd.is_initialized() and hvd.mpi_built() and not hvd.mpi_enabled()
        pytest.raises(ValueError, hvd.rank).match("call init")
        pytest.raises(hvd.HorovodInternalError, hvd.allreduce, np.ones(1)).match("call init")
        hvd.init()
        hvd.init()
        print(hvd.rank(), hvd.size(), hvd.allreduce(np.ones(2), postscale_factor=3))
    """
    assert run(sys.executable, "-c", program).stdout == "0 1 [3. 3.]\n"


def test_ranks_know_their_place(shared_job, transport):
    def place():
        assert hvd.is_homogeneous()
        assert hvd.global_process_set.ranks == [0, 1, 2]
        return (
            hvd.rank(),
            hvd.size(),
            hvd.local_rank(),
            hvd.local_size(),
            hvd.cross_rank(),
            hvd.cross_size(),
            hvd.mpi_enabled(),
        )

    expected = [(rank, 3, rank, 3, 0, 1, transport == "mpi") for rank in range(3)]
    assert shared_job(place, size=3, transport=transport) == expected


@pytest.mark.parametrize("operations", ["shm", "mpi"])
def test_mpirun_starts_a_job_on_either_transport(operations):
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe"]
    with Job(2, operations, launcher=mpirun, ROUNDEL_LOG_LEVEL="info") as job:
        results = job.run(lambda: (hvd.allreduce(1, op=hvd.Sum), hvd.mpi_threads_supported()))
        assert results == [(2, True)] * 2
        assert job.finish() == 0
        assert ("the network transport is MPI" in job.output) == (operations == "mpi")


def test_python_numbers_come_back_as_numbers(shared_job):
    def use():
        rank = hvd.rank()
        results = [
            hvd.allreduce(2**62 - rank - 1, op=hvd.Sum),
            hvd.allreduce(rank),
            hvd.allreduce(rank == 1, op=hvd.Max),
            hvd.synchronize(hvd.allreduce_async(rank * 1j, average=False)),
            hvd.broadcast(rank + 0.1, root_rank=1),
        ]
        return [(type(result), result) for result in results]

    expected = [(int, 2**63 - 3), (float, 0.5), (bool, True), (complex, 1j), (float, 1.1)]
    assert shared_job(use) == [expected] * 2


def test_results_have_horovods_containers(shared_job):
    def use():
        array = np.ones((2, 3), np.float32)
        assert hvd.allreduce_(array) is array
        assert hvd.synchronize(hvd.broadcast_async_(array, 0)) is array
        assert type(hvd.grouped_allreduce([array])) is list
        assert type(hvd.grouped_reducescatter([array])) is list
        assert type(hvd.grouped_allgather([array])) is tuple
        assert hvd.grouped_allreduce_([array])[0] is array
        assert hvd.grouped_allreduce([]) == []
        assert hvd.alltoall(array).shape == (2, 3)
        assert hvd.synchronize(hvd.alltoall_async(array))[1].tolist() == [1, 1]
        assert hvd.alltoall(array, [1, 0])[0].shape == (2 - 2 * hvd.rank(), 3)
        rounded = hvd.allreduce(array / 3, compression=hvd.Compression.fp16)
        assert (rounded.dtype, rounded[0, 0]) == (np.float32, np.float16(1 / 3))

    shared_job(use)


def test_a_handle_gives_its_result_once(shared_job):
    def use():
        handle = hvd.allgather_async(np.array([hvd.rank()]))
        while not hvd.poll(handle):
            pass
        assert hvd.synchronize(handle).tolist() == [0, 1]
        assert hvd.synchronize(handle) is None
        with pytest.raises(ValueError, match=f"handle {handle} is unknown"):
            hvd.poll(handle)

    shared_job(use)


def test_an_async_operation_needs_no_further_call_to_proceed(shared_job):
    def use():
        if hvd.rank() == 1:
            hvd.allreduce(1.0, name="first")
            hvd.allreduce(1.0, name="second")
            hvd.store.set("both done", 1)
        else:
            handles = [hvd.allreduce_async(1.0, name=name) for name in ("first", "second")]
            hvd.store.get("both done")
            assert [hvd.synchronize(handle) for handle in handles] == [1, 1]

    shared_job(use)


def test_bad_arguments_are_refused_at_the_call(shared_job):
    def use():
        rows = np.ones((3, 2))
        lonely = hvd.add_process_set([0])
        refusals = [
            (lambda: hvd.allreduce("text"), TypeError, "not str"),
            (lambda: hvd.allreduce_(1.0), TypeError, "not float"),
            (lambda: hvd.allreduce(np.array(["a"])), ValueError, "dtype <U1 is not supported"),
            (lambda: hvd.allreduce(np.ones(1, ">f4")), ValueError, "dtype >f4 is not supported"),
            (lambda: hvd.allreduce(rows, op=9), ValueError, "op 9 is not"),
            (lambda: hvd.allreduce(rows, op="sum"), TypeError, "op must be an int"),
            (lambda: hvd.allreduce(rows, True, op=hvd.Sum), ValueError, "not both"),
            (lambda: hvd.allreduce(rows, "loss"), TypeError, "average must be a bool"),
            (lambda: hvd.allreduce(rows, name=3), TypeError, "name must be a str"),
            (lambda: hvd.allreduce(rows, name="a\0b"), ValueError, "name must be valid"),
            (lambda: hvd.allreduce(rows, name="n" * 4097), ValueError, "longer than 4096 bytes"),
            (lambda: hvd.allreduce(rows, prescale_factor=np.nan), ValueError, "prescale_factor is"),
            (lambda: hvd.allreduce(rows, timeout=-1), ValueError, "timeout must be"),
            (lambda: hvd.allreduce(rows > 0, name="b"), ValueError, 'allreduce "b": bool tensors'),
            (lambda: hvd.allreduce(rows * 1j, op=hvd.Max), ValueError, "complex128 tensors have"),
            (lambda: hvd.allreduce(2**63, op=hvd.Sum), ValueError, "64 bits"),
            (lambda: hvd.allreduce_(np.broadcast_to(1.0, 3)), ValueError, "read-only"),
            (lambda: hvd.grouped_allreduce(rows), TypeError, "not one tensor"),
            (lambda: hvd.grouped_allreduce_([rows, rows]), ValueError, "tensors 1 and 2 of the"),
            (lambda: hvd.allgather(np.array(1)), ValueError, "a scalar does not have"),
            (lambda: hvd.reducescatter(np.array(1)), ValueError, "a scalar does not have"),
            (lambda: hvd.reducescatter(rows, op=hvd.Max), hvd.HorovodInternalError, "op Sum or"),
            (lambda: hvd.broadcast(rows, 2), ValueError, "root_rank 2 is not in process set 0"),
            (lambda: hvd.broadcast(rows, 2**32), ValueError, "root_rank must be within 32 bits"),
            (lambda: hvd.alltoall(rows), ValueError, "3 rows do not divide among 2 ranks"),
            (lambda: hvd.alltoall(rows, []), ValueError, "one entry for each of the 2 ranks"),
            (lambda: hvd.alltoall(rows, [2, 2]), ValueError, "more than the tensor's 3 rows"),
            (lambda: hvd.alltoall(rows, [-1, 1]), ValueError, "negative entry"),
            (lambda: hvd.alltoall(rows, [1.5, 1]), ValueError, "splits must be a list of integers"),
            (lambda: hvd.barrier(hvd.ProcessSet([0, 1])), TypeError, "is not registered"),
            (lambda: hvd.barrier([0, 1]), TypeError, "process_set must be a ProcessSet"),
            (lambda: hvd.broadcast(rows, 1, process_set=lonely), ValueError, "1 is not in process"),
            (lambda: hvd.add_process_set([0, 2]), ValueError, "has rank 2"),
        ]  # fmt: skip
        # Only on one rank: a refusal must not cost it its place in the order of unnamed calls.
        for call, kind, words in refusals if hvd.rank() == 1 else []:
            with pytest.raises(kind, match=re.escape(words)):
                call()
        assert hvd.remove_process_set(lonely)
        return hvd.allreduce(hvd.rank() + 1.0)

    assert shared_job(use) == [1.5, 1.5]


def test_a_name_in_flight_is_refused_however_fast_it_was(shared_job):
    def use():
        handle = hvd.allreduce_async(1.0, name="x")
        other_kind = hvd.broadcast_async(1.0, 0, name="x")
        threading.Event().wait(0.05)
        with pytest.raises(ValueError, match='allreduce "x": this name is already in flight'):
            hvd.allreduce_async(1.0, name="x")
        return hvd.synchronize(handle), hvd.synchronize(other_kind), hvd.allreduce(1.0, name="x")

    assert shared_job(use) == [(1, 1, 1)] * 2


def test_bad_settings_are_refused_by_name():
    program = "import roundel.numpy as hvd; hvd.init()"
    done = run(
        sys.executable, "-c", program, env=environment(HOROVOD_FUSION_THRESHOLD="big"), check=False
    )
    assert 'ValueError: init: HOROVOD_FUSION_THRESHOLD is "big"' in done.stderr


def test_ranks_must_agree_on_sets_and_settings_at_init():
    def attempts():
        import os

        rank = int(os.environ["HOROVOD_RANK"])
        with pytest.raises(
            ValueError, match=r"sets differ: rank 0 .* gave \[\[0\]\], rank 1 .* gave \[\]"
        ):
            hvd.init(process_sets=[hvd.ProcessSet([0])] if rank == 0 else None)
        with pytest.raises(ValueError, match="has rank 5"):
            hvd.init(process_sets=[hvd.ProcessSet([5])])
        with pytest.raises(ValueError, match="already process set 0"):
            hvd.init(process_sets=[hvd.ProcessSet([1, 0])])
        # As with Horovod, that one leaves the job running.
        hvd.barrier()
        refused = hvd.ProcessSet([0])
        hvd.shutdown()
        raised(ValueError, hvd.init, process_sets=[refused, [0]], match="already process set 1")
        hvd.init(process_sets=[corrected := hvd.ProcessSet([1]), refused])
        assert (corrected.process_set_id, refused.process_set_id) == (1, 2)
        assert hvd.allreduce(7, process_set=[refused, corrected][rank]) == 7
        hvd.barrier()
        hvd.shutdown()
        os.environ["ROUNDEL_PEER_TIMEOUT"] = str(50 + rank)
        with pytest.raises(ValueError, match="ROUNDEL_PEER_TIMEOUT differ"):
            hvd.init()
        del os.environ["ROUNDEL_PEER_TIMEOUT"]
        sets = [hvd.ProcessSet([1]), hvd.ProcessSet([0])]
        hvd.init(process_sets=sets)
        return [each.process_set_id for each in sets], hvd.allreduce(7, process_set=sets[1 - rank])

    with Job(2, init=False) as job:
        assert job.run(attempts) == [([1, 2], 7)] * 2


def test_process_sets_come_and_go(shared_job):
    def use():
        odd = hvd.ProcessSet([2, 1])
        assert (odd.size(), odd.rank(), hvd.remove_process_set(odd)) == (None, None, False)
        assert hvd.add_process_set(odd) is odd
        assert str(odd) == "ProcessSet(process_set_id=1, ranks=[1, 2], mpi_comm=None)"
        if odd.included():
            assert hvd.allgather_object(odd.rank(), process_set=odd) == [0, 1]
        else:
            raised(ValueError, odd.rank)
            raised(ValueError, hvd.barrier, odd, match="rank 0 is not in process set 1")
        raised(ValueError, hvd.add_process_set, [1, 2], match="already process set 1")
        with pytest.raises(hvd.MismatchError, match="process sets differ"):
            hvd.add_process_set([hvd.rank()])

        pending = hvd.allreduce_async(1.0, process_set=odd) if hvd.rank() == 1 else None
        stale = copy.copy(odd)
        assert not hvd.remove_process_set(hvd.global_process_set)
        assert hvd.remove_process_set(odd)
        assert odd.process_set_id is None
        if pending is not None:
            raised(ValueError, hvd.synchronize, pending, match="its process set was removed")
        successor = hvd.add_process_set([0, 1])
        assert (successor.process_set_id, stale.process_set_id) == (1, None)
        raised(ValueError, hvd.barrier, stale, match="is not registered")
        hvd.remove_process_set(successor)

    shared_job(use, size=3)


def test_objects_of_any_size_and_kind_are_gathered(shared_job):
    def use():
        rank = hvd.rank()
        gathered = hvd.allgather_object([None, lambda x: x + rank, "x" * 3_000_000][rank])
        assert (gathered[0], gathered[1](1), len(gathered[2])) == (None, 2, 3_000_000)
        with pytest.raises(TypeError if rank == 1 else hvd.HorovodInternalError, match="pickle"):
            hvd.allgather_object(threading.Lock() if rank == 1 else 0)
        return hvd.allgather_object(rank)

    assert shared_job(use, size=3) == [[0, 1, 2]] * 3


def test_broadcast_seed_warns_where_the_seed_differed(shared_job):
    def use():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            seed = hvd.broadcast_seed([5, 2**80, None][hvd.rank()], root_rank=1)
        return seed, [str(warning.message) for warning in caught]

    warning = f"rank 0 had seed 5, and now has rank 1's, {2**80}"
    assert shared_job(use, size=3) == [(2**80, [warning]), (2**80, []), (2**80, [])]


def test_results_are_the_same_bits_whatever_the_transport_fusion_and_timing(shared_job):
    def use(seed):
        random = np.random.default_rng(hvd.rank())
        arrays = [random.normal(size=size).astype("f4") for size in (3, 40_000, 999, 500_000)]
        order = np.random.default_rng([seed, hvd.rank()]).permutation(len(arrays))
        for handle in [hvd.allreduce_async_(arrays[index], name=str(index)) for index in order]:
            hvd.synchronize(handle)
        return np.concatenate(arrays).tobytes()

    results = shared_job(use, 0, size=3) + shared_job(use, 2, size=3, ROUNDEL_FUSION_THRESHOLD=0)
    for transport in ("mpi", "tcp"):
        results += shared_job(use, 1, size=3, transport=transport, ROUNDEL_DETERMINISTIC=1)
    assert len(set(results)) == 1


def test_errors_survive_pickling():
    error = pickle.loads(pickle.dumps(hvd.PeerError("gone", name="x", ranks=[3])))
    assert (type(error), str(error), error.name, error.ranks) == (hvd.PeerError, "gone", "x", [3])


def test_only_one_thread_may_wait_for_a_handle(shared_job):
    def use():
        if hvd.rank() == 1:
            hvd.store.get("refused")
            return hvd.allreduce(1.0)
        handle = hvd.allreduce_async(3.0)
        with concurrent.futures.ThreadPoolExecutor() as pool:
            waits = [pool.submit(hvd.synchronize, handle) for _ in range(2)]
            refused = next(concurrent.futures.as_completed(waits))
            hvd.store.set("refused", 1)
        assert "another thread" in str(refused.exception())
        return waits[1 - waits.index(refused)].result()

    assert shared_job(use) == [2, 2]
