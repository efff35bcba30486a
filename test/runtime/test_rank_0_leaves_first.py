"""Rank 0's process serves the other ranks after its program has ended, unless that has failed."""

import ctypes
import os
import signal
import sys
import time

import pytest

import roundel.numpy as hvd
from jobs import Job, kept, raised, state_of, wait_until


def exit_without_python(status):
    """As a C program does that has not called roundel_shutdown."""
    ctypes.CDLL(None).exit(status)


def shut_down_and_exit(status):
    hvd.shutdown()
    sys.exit(status)


EXITS = [sys.exit, shut_down_and_exit, exit_without_python]


def end_rank_0(job, way, status):
    job.start(lambda: way(status), ranks=[0])
    job.run(lambda: raised(hvd.PeerError, hvd.barrier, match="rank 0 .* left"), ranks=[1, 2])


@pytest.mark.parametrize("way", EXITS)
@pytest.mark.long_except("mpi-exit$")
def test_the_store_and_other_sets_outlast_its_program(transport, way):
    def use():
        hvd.store.add("counter", 1)
        total = hvd.allreduce(hvd.rank(), op=hvd.Sum, process_set=kept["pair"])
        return total, hvd.store.get("counter")

    with Job(3, transport) as job:
        job.run(lambda: kept.update(pair=hvd.add_process_set([1, 2])))
        end_rank_0(job, way, 0)
        assert job.run(use, ranks=[1, 2]) == [(3, 2), (3, 2)]
        assert (job.finish(), job.output) == (0, "")


@pytest.mark.parametrize("way", EXITS)
@pytest.mark.long_except("^exit$")
def test_its_failure_ends_the_job(way):
    with Job(3) as job:
        end_rank_0(job, way, 3)
        wait_until(lambda: not state_of(job.pids[0]))
        assert job.finish() == 1
        assert f"rank 0 ({os.uname().nodename}) exited with status 3" in job.output.splitlines()[-1]


def test_a_get_ends_when_all_remaining_ranks_wait():
    with Job(3, ROUNDEL_DEADLOCK_TIMEOUT=0.2) as job:
        end_rank_0(job, sys.exit, 0)
        job.start(lambda: hvd.store.get("late"), ranks=[1])
        job.run(lambda: time.sleep(0.5) or hvd.store.set("late", 7), ranks=[2])
        assert job.results([1]) == [7]
        blamed = job.run(lambda: raised(hvd.PeerError, hvd.store.get, "never").ranks, ranks=[1, 2])
        assert blamed == [[0], [0]]


def test_a_rank_that_dies_afterwards_is_named():
    with Job(3) as job:
        end_rank_0(job, sys.exit, 0)
        job.start(lambda: raised(hvd.PeerError, hvd.store.get, "k", match="died").ranks, ranks=[1])
        job.signal(2, signal.SIGKILL)
        assert job.results([1]) == [[2]]


def test_its_next_init_waits_for_the_others():
    def again():
        hvd.shutdown()
        hvd.init()
        return hvd.allreduce(1, op=hvd.Sum), hvd.store.compare_set(f"k{hvd.rank()}", None, 0)

    with Job(2) as job:
        job.run(lambda: hvd.shutdown(), ranks=[0])
        job.start(again, ranks=[0])
        assert job.run(lambda: hvd.store.add("k1", 5), ranks=[1]) == [5]
        job.start(again, ranks=[1])
        assert job.results() == [(2, True), (2, True)]


@pytest.mark.long
def test_its_next_init_ends_the_previous_job_after_the_start_timeout():
    with Job(2, ROUNDEL_START_TIMEOUT=3) as job:
        assert job.run(lambda: hvd.shutdown() or hvd.init([0]) or hvd.size(), ranks=[0]) == [1]
        job.run(lambda: raised(hvd.PeerError, hvd.store.add, "k", 1, match="left"), ranks=[1])


@pytest.mark.long
def test_its_forked_child_exits_without_waiting():
    def fork():
        hvd.shutdown()
        if (child := os.fork()) == 0:
            sys.exit(0)
        return os.waitpid(child, 0)[1]

    with Job(2) as job:
        assert job.run(fork, ranks=[0]) == [0]
        assert job.run(lambda: hvd.store.add("k", 1), ranks=[1]) == [1]
        assert job.finish() == 0
