"""What `join` does to deadlines and errors. The transport suite has its results."""

import time

import numpy as np

import roundel.numpy as hvd
from jobs import Job, raised


def test_a_joined_rank_is_neither_stalled_nor_deadlocked():
    def use():
        for _ in range(4 if hvd.rank() > 0 else 0):
            # Rank 1 is blocked for longer than a deadlock may last, but only by a slow rank.
            time.sleep(0.6 * (hvd.rank() - 1))
            assert hvd.allreduce(hvd.rank(), op=hvd.Min) == 1
            assert hvd.allgather_object(hvd.rank()) == [1, 2]
            hvd.barrier()
        return hvd.join() > 0

    with Job(3, ROUNDEL_DEADLOCK_TIMEOUT=0.2, ROUNDEL_STALL_SHUTDOWN_TIME_SECONDS=2) as job:
        assert job.run(use) == [True] * 3


def test_joining_a_set_or_the_whole_job(shared_job):
    def use():
        pair = hvd.add_process_set([0, 1])
        total = None
        for joined in (pair, hvd.global_process_set):
            if hvd.rank() == 1:
                total = hvd.allreduce(np.ones(1), process_set=pair).item()
            if joined.included():
                hvd.join(process_set=joined)
            else:
                raised(ValueError, hvd.join, process_set=pair, match="rank 2 is not in")
        hvd.remove_process_set(pair)
        return total

    assert shared_job(use, size=3) == [None, 0.5, None]


def test_mismatches_are_still_found_and_a_join_that_fails_is_over():
    def mismatch():
        error = raised(hvd.MismatchError, hvd.allreduce, np.ones(hvd.rank()), match="shapes differ")
        raised(hvd.MismatchError, hvd.broadcast_object, None, 0, match="root, rank 0 .* has joined")
        return error.ranks

    with Job(3) as job:
        job.start(lambda: raised(hvd.AbortedError, hvd.join), ranks=[0])
        assert job.run(mismatch, ranks=[1, 2]) == [[1, 2]] * 2
        job.run(lambda: hvd.abort("enough"), ranks=[1])
        job.results([0])
        job.run(lambda: hvd.reset())
        job.run(lambda: raised(hvd.CollectiveTimeoutError, hvd.join, timeout=0), ranks=[0])
        assert job.run(lambda: hvd.allreduce(1, op=hvd.Sum)) == [3] * 3
