"""Programs that are right, and that other libraries hang on, refuse or get wrong."""

import hashlib
import signal
import threading

import numpy as np
import pytest

import roundel.numpy as hvd
from jobs import Job, deliver, kept


def test_broadcast_object_ignores_what_other_ranks_pass(shared_job, transport):
    def use():
        return hvd.broadcast_object({"lr": 0.1} if hvd.rank() == 0 else None)

    assert shared_job(use, transport=transport) == [{"lr": 0.1}] * 2


def test_all_ranks_raise_if_the_root_cannot_pickle(shared_job, transport):
    def use():
        kind = TypeError if hvd.rank() == 0 else hvd.HorovodInternalError
        with pytest.raises(kind, match=r"cannot pickle '_thread\.lock'"):
            hvd.broadcast_object(threading.Lock())
        return hvd.broadcast_object(hvd.rank())

    assert shared_job(use, transport=transport) == [0, 0]


@pytest.mark.long
def test_an_object_of_over_two_gibibytes_arrives_whole(shared_job, transport):
    def use():
        sent = bytes(range(251)) * (int(2.2 * 2**30) // 251) if hvd.rank() == 0 else None
        received = hvd.broadcast_object(sent)
        return len(received), hashlib.sha1(received).digest()

    root, other = shared_job(use, transport=transport)
    assert root == other
    assert root[0] > 2**31


@pytest.mark.long_except("shm")
def test_a_tensor_of_over_two_billion_elements_is_reduced_whole(shared_job, transport):
    def use():
        tensor = np.full(2**31 + 5, hvd.rank() + 1, np.uint8)
        tensor[-1] = 100
        hvd.allreduce_(tensor, op=hvd.Sum)
        return tensor[:-1].min(), tensor[:-1].max(), tensor[-1]

    assert shared_job(use, transport=transport) == [(3, 3, 200)] * 2


def test_reductions_in_opposite_orders_pair_by_name(shared_job, transport):
    def use():
        for _ in range(10):
            order = range(20)[:: 1 - 2 * hvd.rank()]
            handles = {
                i: hvd.allreduce_async(i * 10 ** hvd.rank(), name=str(i), op=hvd.Sum) for i in order
            }
            assert [hvd.synchronize(handles[i]) for i in range(20)] == [11 * i for i in range(20)]

    shared_job(use, transport=transport)


def test_one_column_is_reduced_in_place(shared_job, transport):
    def use():
        matrix = np.arange(6).reshape(2, 3) + 10 * hvd.rank()
        hvd.allreduce_(matrix[:, 1], op=hvd.Sum)
        return matrix.tolist()

    expected = [[[0, 12, 2], [3, 18, 5]], [[10, 12, 12], [13, 18, 15]]]
    assert shared_job(use, transport=transport) == expected


@pytest.mark.long_except("shm")
def test_roots_are_ranks_of_the_job_and_disjoint_sets_do_not_wait_for_each_other(transport):
    def start_large():
        kept["handle"] = hvd.allreduce_async_(
            np.ones(2**28, "f4"), op=hvd.Sum, process_set=kept["low"]
        )
        deliver(kept["handle"])

    def small():
        assert hvd.broadcast_object(hvd.rank(), root_rank=3, process_set=kept["high"]) == 3
        return hvd.allreduce(np.ones(1, "f4"), op=hvd.Sum, process_set=kept["high"]).item()

    with Job(4, transport) as job:
        job.run(
            lambda: kept.update(low=hvd.add_process_set([0, 1]), high=hvd.add_process_set([2, 3]))
        )
        # The gibibyte is agreed on first, and stays in transit for as long as rank 1 is stopped.
        job.run(start_large, ranks=[1])
        job.signal(1, signal.SIGSTOP)
        job.run(start_large, ranks=[0])
        assert job.run(small, ranks=[2, 3]) == [2, 2]
        assert job.run(lambda: hvd.poll(kept["handle"]), ranks=[0]) == [False]
        job.signal(1, signal.SIGCONT)
        assert job.run(lambda: hvd.synchronize(kept["handle"]).min(), ranks=[0, 1]) == [2, 2]
