"""Ranks that die, freeze or leave, and ranks that only seem to."""

import ctypes
import os
import signal
import sys
import time

import numpy as np
import pytest

import chaos
import roundel.numpy as hvd
from jobs import Job, kept, limit_memory, raised


def reduce_until_it_fails():
    tensor = np.empty(300_000, np.float32)
    try:
        while True:
            tensor.fill(1)
            assert (hvd.allreduce_(tensor, name="gradient", op=hvd.Sum) == hvd.size()).all()
    except hvd.HorovodInternalError as error:
        failed_at = time.monotonic()
        raised(type(error), hvd.barrier)
        raised(type(error), hvd.store.get, "anything")
        hvd.shutdown()
        return error, failed_at


def others(victim):
    return [rank for rank in range(3) if rank != victim]


def assert_blames(error, victim, cause):
    assert (type(error), error.ranks, error.name) == (hvd.PeerError, [victim], "gradient")
    assert f'allreduce "gradient": rank {victim} ({os.uname().nodename}) {cause}' in str(error)


@pytest.mark.parametrize("victim", [0, 2])
def test_a_killed_rank_is_named_within_two_seconds(transport, victim):
    with Job(3, transport) as job:
        job.start(reduce_until_it_fails)
        time.sleep(0.2)
        killed_at = time.monotonic()
        job.signal(victim, signal.SIGKILL)
        for error, failed_at in job.results(others(victim)):
            assert_blames(error, victim, "died")
            assert failed_at - killed_at < 2


@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.long_except("shm-0|mpi-2|tcp-2")
def test_a_stopped_rank_is_named_after_the_peer_timeout(transport, victim):
    with Job(3, transport, ROUNDEL_PEER_TIMEOUT=2) as job:
        job.start(reduce_until_it_fails)
        time.sleep(0.2)
        stopped_at = time.monotonic()
        job.signal(victim, signal.SIGSTOP)
        for error, failed_at in job.results(others(victim)):
            assert_blames(error, victim, "froze")
            assert failed_at - stopped_at > 1
        # It learns what has happened when it wakes.
        job.signal(victim, signal.SIGCONT)
        assert_blames(job.results([victim])[0][0], victim, "froze")


@pytest.mark.parametrize("leaver", [0, 2])
@pytest.mark.long_except("shm-2|mpi-0|tcp-2")
def test_a_rank_that_returns_early_is_named(transport, leaver):
    def reduce_once():
        return raised(hvd.PeerError, hvd.allreduce, 1.0, name="gradient")

    with Job(3, transport) as job:
        job.start(lambda: sys.exit(0), ranks=[leaver])
        for error in job.run(reduce_once, ranks=others(leaver)):
            assert_blames(error, leaver, "left the job")
        assert job.finish() == 0


@pytest.mark.parametrize("kind", ["allgather", "alltoall"])
@pytest.mark.long_except("shm-allgather|tcp-alltoall")
def test_a_rank_without_memory_for_a_large_output_is_named(transport, kind):
    def use():
        tensor = np.broadcast_to(np.uint8(1), 1 << 28)
        if hvd.rank() == 1:
            limit_memory(100 << 20)
        return raised(hvd.PeerError, getattr(hvd, kind), tensor)

    with Job(2, transport) as job:
        for error in job.run(use):
            assert error.ranks == [1]
            assert f"rank 1 ({os.uname().nodename}) failed: cannot allocate" in str(error)


def test_a_set_goes_on_without_a_rank_that_it_does_not_need(transport):
    with Job(3, transport) as job:
        job.run(lambda: kept.update(pair=hvd.add_process_set([0, 1])))
        job.run(lambda: hvd.shutdown(), ranks=[2])
        total = job.run(
            lambda: hvd.allreduce(1, op=hvd.Sum, process_set=kept["pair"]), ranks=[0, 1]
        )
        assert total == [2, 2]


@pytest.mark.long_except("shm")
def test_a_busy_rank_is_no_fault(transport):
    def use():
        if hvd.rank() == 0:
            ctypes.PyDLL(None).sleep(3)  # With the GIL held.
        return hvd.allreduce(1, name="late", op=hvd.Sum)

    variables = {"ROUNDEL_PEER_TIMEOUT": 1.5, "ROUNDEL_DEADLOCK_TIMEOUT": 0.5}
    with Job(2, transport, ROUNDEL_STALL_CHECK_TIME_SECONDS=0.5, **variables) as job:
        assert job.run(use) == [2, 2]
        assert job.finish() == 0
        assert (
            job.output.count(f'rank 0 ({os.uname().nodename}) has not called allreduce "late"') == 1
        )


@pytest.mark.long_except("tcp")
def test_a_job_that_is_paused_as_a_whole_is_no_fault(transport):
    def reduce():
        return hvd.allreduce(1, op=hvd.Sum, timeout=2.5)

    with Job(3, transport, ROUNDEL_PEER_TIMEOUT=2) as job:
        job.start(reduce, ranks=[0, 1])
        time.sleep(0.2)
        for rank in range(3):
            job.signal(rank, signal.SIGSTOP)
        time.sleep(3)
        for rank in range(3):
            job.signal(rank, signal.SIGCONT)
        time.sleep(0.4)
        job.start(reduce, ranks=[2])
        assert job.results() == [3, 3, 3]


def test_a_forked_child_does_not_hide_its_parents_death():
    def fork():
        if os.fork() == 0:
            time.sleep(60)  # The launcher ends it.
            os._exit(0)

    with Job(3) as job:
        job.run(fork, ranks=[2])
        job.signal(2, signal.SIGKILL)
        assert_blames(job.run(reduce_until_it_fails, ranks=[0])[0][0], 2, "died")


def test_shutdown_does_not_wait_for_ever_for_a_frozen_rank(transport):
    with Job(2, transport, ROUNDEL_PEER_TIMEOUT=1) as job:
        job.signal(1, signal.SIGSTOP)
        assert job.run(lambda: hvd.shutdown() or hvd.is_initialized(), ranks=[0]) == [False]


@pytest.mark.long_except("shm|mpi")
def test_init_names_the_ranks_that_never_call_it(transport):
    with Job(3, transport, init=False, ROUNDEL_START_TIMEOUT=1) as job:
        for error in job.run(lambda: raised(hvd.PeerError, hvd.init), ranks=[0, 1]):
            assert error.ranks == [2]
            assert "did not call init within 1 s" in str(error)
        assert job.run(lambda: hvd.init() or hvd.allreduce(1, op=hvd.Sum)) == [3, 3, 3]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.long_except("shm-0|mpi-1|tcp-2")
def test_chaos(transport, seed):
    chaos.inject_fault(seed, transport)
