"""Ranks that are alive, but do not make the same calls."""

import os
import re
import signal
import threading
import time

import numpy as np
import pytest

import roundel.numpy as hvd
from jobs import Job, deliver, kept, raised
from roundel._compat import zip_strict

HOST = os.uname().nodename
QUICK = {"ROUNDEL_DEADLOCK_TIMEOUT": 0.5}


def assert_usable():
    hvd.barrier()
    assert hvd.allreduce(hvd.rank(), op=hvd.Sum) == sum(range(hvd.size()))


@pytest.mark.parametrize("earlier_uses", [0, 5])
@pytest.mark.parametrize(
    ("odd_one", "account"),
    [
        ({"tensor": np.ones((3, 2))}, "shapes differ: ranks 0-1 gave [2, 3], {} gave [3, 2]"),
        ({"tensor": np.ones((2, 3), "i8")}, "dtypes differ: ranks 0-1 gave float64, {} gave int64"),
        ({"op": hvd.Max}, "ops differ: ranks 0-1 gave Average, {} gave Max"),
        ({"prescale_factor": 0.1}, "prescale factors differ: ranks 0-1 gave 1, {} gave 0.1"),
        ({"postscale_factor": 2}, "postscale factors differ: ranks 0-1 gave 1, {} gave 2"),
        ({"root_rank": 1}, "roots differ: ranks 0-1 gave 0, {} gave 1"),
    ],
)
def test_a_mismatch_says_who_gave_what(shared_job, transport, earlier_uses, odd_one, account):
    kind = "broadcast" if "root_rank" in odd_one else "allreduce"
    name = f"{account[:9]} {earlier_uses}"

    def use():
        collective = getattr(hvd, kind)
        usual = {"tensor": np.ones((2, 3)), "name": name}
        usual |= {"root_rank": 0} if kind == "broadcast" else {}
        for _ in range(earlier_uses):
            collective(**usual)
        with pytest.raises(hvd.MismatchError) as caught:
            collective(**usual | (odd_one if hvd.rank() == 2 else {}))
        assert (collective(**usual) == 1).all()
        return str(caught.value), caught.value.name, caught.value.ranks

    message = f'{kind} "{name}": ' + account.format(f"rank 2 ({HOST})")
    assert shared_job(use, size=3, transport=transport) == [(message, name, [2])] * 3


def test_two_roots_are_both_named(shared_job, transport):
    def use():
        error = raised(hvd.MismatchError, hvd.broadcast, np.ones(1), hvd.rank())
        assert f"rank 0 ({HOST}) gave 0, rank 1 ({HOST}) gave 1" in str(error)
        raised(hvd.MismatchError, hvd.broadcast_object, "mine", hvd.rank())
        assert_usable()
        return error.ranks

    assert shared_job(use, transport=transport, **QUICK) == [[0, 1]] * 2


def test_unnamed_calls_in_another_order_are_a_mismatch(shared_job, transport):
    def use():
        with pytest.raises(hvd.MismatchError, match="collectives differ"):
            [hvd.allreduce, hvd.allgather][hvd.rank()](np.ones(1))
        with pytest.raises(hvd.MismatchError, match="group sizes differ"):
            hvd.grouped_allreduce([np.ones(1)] * hvd.rank())
        assert_usable()

    shared_job(use, transport=transport, **QUICK)


def test_ranks_that_block_on_different_names_get_a_deadlock(shared_job, transport):
    def use():
        with pytest.raises(hvd.DeadlockError) as caught:
            hvd.allreduce(1.0, name="ab"[hvd.rank()])
        assert f'rank 0 ({HOST}) waits in allreduce "a" for rank 1' in str(caught.value)
        assert f'rank 1 ({HOST}) waits in allreduce "b" for rank 0' in str(caught.value)
        assert hvd.allreduce(1.0, name="a") == hvd.allreduce(1.0, name="b") == 1
        return caught.value.name, caught.value.ranks

    assert shared_job(use, transport=transport, **QUICK) == [("a", [0, 1]), ("b", [0, 1])]


def test_a_barrier_against_an_allreduce_suggests_joining(shared_job, transport):
    def use():
        with pytest.raises(hvd.DeadlockError, match=r"waits in barrier .* join"):
            hvd.barrier() if hvd.rank() == 0 else hvd.allreduce(1.0)
        assert_usable()

    shared_job(use, transport=transport, **QUICK)


@pytest.mark.long_except("shm")
def test_a_cycle_through_three_sets_is_a_deadlock(transport):
    def use():
        pairs = [hvd.add_process_set(ranks) for ranks in ([0, 1], [1, 2], [0, 2])]
        error = raised(hvd.DeadlockError, hvd.barrier, pairs[hvd.rank()])
        assert_usable()
        return error.ranks

    with Job(3, transport, **QUICK) as job:
        assert job.run(use) == [[0, 1, 2]] * 3


def test_a_timeout_reaches_the_late_rank_and_leaves_the_tensor_alone(shared_job, transport):
    def use():
        tensor = np.full(3, hvd.rank())
        if hvd.rank() == 1:
            hvd.store.get("gave up")
        with pytest.raises(hvd.CollectiveTimeoutError, match=r"its timeout of 0\.2 s") as caught:
            hvd.allreduce_(tensor, timeout=0.2 if hvd.rank() == 0 else None)
        hvd.store.set("gave up", 1)
        assert_usable()
        return caught.value.ranks, tensor.tolist()

    assert shared_job(use, transport=transport, **QUICK) == [([1], [0, 0, 0]), ([1], [1, 1, 1])]


@pytest.mark.long_except("tcp")
def test_the_stall_deadline_ends_a_wait_for_a_rank_that_never_calls(transport):
    def use():
        with pytest.raises(hvd.CollectiveTimeoutError, match=rf"rank 1 \({HOST}\) did not call"):
            hvd.barrier()
        raised(hvd.CollectiveTimeoutError, hvd.store.get, "never")

    with Job(2, transport, ROUNDEL_STALL_SHUTDOWN_TIME_SECONDS=0.3) as job:
        job.run(use, ranks=[0])


@pytest.mark.parametrize("when", ["before it can coordinate", "in the transfer"])
@pytest.mark.long_except("transfer|shm")
def test_a_timeout_holds_even_if_a_rank_has_stopped(transport, when):
    stopped, waiting = (0, 1) if when == "before it can coordinate" else (1, 0)

    def submit():
        kept["handle"] = hvd.allreduce_async(np.ones(10**6), name="x")
        deliver(kept["handle"])

    def wait():
        with pytest.raises(hvd.CollectiveTimeoutError, match=re.escape("call reset()")) as caught:
            hvd.allreduce(np.ones(10**6), name="x", timeout=0.2)
        return caught.value.ranks

    # Without votes, the stopped rank's request is sure to be at the coordinator.
    with Job(2, transport, ROUNDEL_CACHE_CAPACITY=0) as job:
        job.run(submit, ranks=[stopped])
        job.signal(stopped, signal.SIGSTOP)
        assert job.run(wait, ranks=[waiting]) == [[stopped]]
        job.signal(stopped, signal.SIGCONT)
        job.run(
            lambda: raised(hvd.AbortedError, hvd.synchronize, kept["handle"]),
            ranks=[stopped],
        )
        job.run(lambda: hvd.reset() or assert_usable())
        assert job.finish() == 0


def test_an_abort_fails_pending_and_later_calls_until_the_reset(shared_job, transport):
    def use():
        pending = hvd.allreduce_async(1.0, name=f"only on {hvd.rank()}")
        hvd.reset()  # With nothing to undo, it is a barrier.
        hvd.store.add("ready", 1)
        if hvd.rank() == 1:
            while hvd.store.get("ready") < 3:
                time.sleep(0.01)
            threading.Timer(0.05, hvd.abort, ["the loss is NaN"]).start()
        for call in (
            lambda: hvd.synchronize(pending),
            hvd.barrier,
            lambda: hvd.add_process_set([0]),
        ):
            with pytest.raises(
                hvd.AbortedError, match="aborted the job: the loss is NaN"
            ) as caught:
                call()
            assert caught.value.ranks == [1]
        hvd.reset()
        assert_usable()

    shared_job(use, size=3, transport=transport)


def test_a_reset_can_time_out_and_be_tried_again(transport):
    def reset_in_vain():
        raised(hvd.CollectiveTimeoutError, hvd.reset, timeout=0.1)

    with Job(2, transport) as job:
        job.run(lambda: hvd.abort("why not"))
        job.run(reset_in_vain, ranks=[0])
        job.run(lambda: raised(hvd.CollectiveTimeoutError, hvd.reset), ranks=[1])
        job.run(lambda: hvd.reset() or assert_usable())


@pytest.mark.long_except("shm")
def test_a_rank_that_is_late_for_a_deadlock_stays_in_step(transport):
    with Job(3, transport, **QUICK) as job:
        for ranks in ([0, 1], [2]):
            job.run(
                lambda: raised(hvd.DeadlockError, hvd.allreduce, 1, name="aba"[hvd.rank()]),
                ranks=ranks,
            )
        sums = job.run(
            lambda: [
                hvd.allreduce(n, name=name, op=hvd.Sum)
                for name, n in zip_strict("bab", (1, 10, 100))
            ]
        )
        assert sums == [[3, 30, 300]] * 3


def test_a_reset_excuses_a_rank_that_never_made_the_call_that_timed_out(shared_job, transport):
    def use():
        if hvd.rank() == 0:
            raised(hvd.CollectiveTimeoutError, hvd.allreduce, 5, timeout=0)
        hvd.reset()
        assert_usable()

    shared_job(use, transport=transport, **QUICK)


def test_a_timeout_spares_the_job_if_the_partner_is_only_busy_in_another_set():
    def use():
        low, high = hvd.add_process_set([0, 1]), hvd.add_process_set([1, 2])
        if hvd.rank() != 0:
            # This takes seconds, since the outboxes are so small.
            slow = hvd.allreduce_async_(np.ones(2**27, "f4"), process_set=high)
        hvd.store.add("submitted", 1)
        if hvd.rank() == 1:
            while hvd.store.get("submitted") < 3:
                time.sleep(0.01)
            quick = hvd.allreduce_async(1.0, process_set=low)
            hvd.poll(quick)  # Or the request would wait a moment for others to go with it.
            hvd.store.set("ready", 1)
            assert hvd.synchronize(quick) == 1
        if hvd.rank() == 0:
            hvd.store.get("ready")
            assert hvd.allreduce(1.0, process_set=low, timeout=0) == 1
        else:
            hvd.synchronize(slow)
        assert_usable()

    with Job(3, ROUNDEL_STAGING_BYTES=2048) as job:
        job.run(use)


def test_an_abort_is_still_the_cause_once_a_rank_has_left_over_it():
    with Job(2) as job:
        job.run(lambda: hvd.abort("the loss is NaN"), ranks=[1])
        job.run(lambda: hvd.shutdown(), ranks=[0])
        job.run(lambda: raised(hvd.AbortedError, hvd.barrier, match="the loss is NaN"), ranks=[1])
