"""Errors name the right rank, though a relay speaks for its host. Rank 1 relays for 2 and 3."""

import signal
import time

import numpy as np
import pytest

import roundel.numpy as hvd
from jobs import Job, kept, raised
from roundel._compat import zip_strict


def relayed_job(**variables):
    launcher = ["roundelrun", "-H", "127.0.0.2:1,127.0.0.3:3"]
    return Job(4, "gloo", launcher=launcher, ROUNDEL_RELAY_RANKS=4, **variables)


def test_a_mismatch_a_timeout_and_the_report_name_one_rank_of_a_host():
    def use():
        odd = raised(hvd.MismatchError, hvd.allreduce, np.ones(1 + (hvd.rank() == 2)))
        if hvd.rank() == 3:
            hvd.store.get("gave up")
        timeout = 1 if hvd.rank() == 0 else None
        late = raised(hvd.CollectiveTimeoutError, hvd.allreduce, 1, timeout=timeout)
        hvd.store.set("gave up", 1)
        for _ in range(20):
            time.sleep(0.02 if hvd.rank() == 2 else 0)  # A relay holds requests for longer.
            assert hvd.allreduce(1, op=hvd.Sum) == 4
        return odd.ranks, late.ranks, hvd.report()

    with relayed_job(ROUNDEL_REPORT=1) as job:
        odd, late, reports = zip_strict(*job.run(use))
        assert job.finish() == 0
    assert (odd, late) == (([2],) * 4, ([3],) * 4)
    assert np.argmax([each["times_last"] for each in reports[0]["ranks"]]) == 2


def test_its_host_goes_on_when_the_relay_has_left():
    def prepare():
        kept["rest"] = hvd.add_process_set([0, 2, 3])

    def go_on():
        if hvd.rank() == 1:
            return hvd.shutdown()
        totals = {hvd.allreduce(1, op=hvd.Sum, process_set=kept["rest"]) for _ in range(300)}
        return totals, raised(hvd.PeerError, hvd.barrier).ranks

    with relayed_job() as job:
        job.run(prepare)
        assert job.run(go_on) == [({3}, [1]), None, ({3}, [1]), ({3}, [1])]
        assert job.finish() == 0


def test_its_host_goes_on_while_the_relay_is_stopped():
    def talk():
        [hvd.send, hvd.recv][hvd.rank() - 2](np.ones(1), 5 - hvd.rank())

    def miss_it():
        return raised(hvd.CollectiveTimeoutError, hvd.allreduce, 1, timeout=0.5).ranks

    with relayed_job(ROUNDEL_PEER_TIMEOUT=0) as job:
        job.signal(1, signal.SIGSTOP)
        job.run(talk, ranks=[2, 3])
        job.run(lambda: kept.update(handle=hvd.allreduce_async(1)), ranks=[2, 3])
        assert job.run(miss_it, ranks=[0]) == [[1]]
        job.signal(1, signal.SIGCONT)
        job.run(miss_it, ranks=[1])
        assert job.run(lambda: hvd.allreduce(1, op=hvd.Sum)) == [4] * 4
        assert job.finish() == 0
    assert job.output.count("rank 1 does not seem to be running") == 1


@pytest.mark.parametrize(("number", "word"), [(signal.SIGKILL, "died"), (signal.SIGSTOP, "froze")])
@pytest.mark.parametrize("victim", [1, 2])
def test_a_lost_rank_is_named_whether_it_relays_or_is_relayed(victim, number, word):
    def use():
        error = raised(hvd.PeerError, hvd.allreduce, 1)
        return error.ranks, word in str(error)

    others = [rank for rank in range(4) if rank != victim]
    with relayed_job(ROUNDEL_PEER_TIMEOUT=2) as job:
        job.start(use, ranks=others)
        job.signal(victim, number)
        assert job.results(others) == [([victim], True)] * 3
