"""The launcher's side of --respawn, and the copies of commits, with a program without PyTorch."""

import json
import os
import signal
import sys

import cloudpickle
import numpy as np
import pytest

import roundel
import roundel.numpy as hvd
from elastic_jobs import COUNTER, A, B, C, ElasticJob
from jobs import HANG_TIMEOUT
from roundel._commit_copies import choose_keepers
from roundel.common import elastic

cloudpickle.register_pickle_by_value(sys.modules[__name__])


def start(flags, hosts=None, **variables):
    return ElasticJob(flags, hosts, program=(COUNTER, "plain"), **variables)


def places(members):
    return [(each["host"], each["local_rank"]) for each in members]


def test_a_replacement_gets_the_rank_and_the_host_until_the_limit(tmp_path):
    with start(f"-np 3 --respawn 2 -H {A}:2,{B},{C} --output-filename {tmp_path}") as job:
        first = members = job.wait_for_members(3)
        for rank in 0, 2:
            job.signal(members[rank], signal.SIGKILL)
            members = job.wait_for_members(3, after=members)
            assert places(members) == places(first)
        assert [each["worker"] for each in members] == [3, 1, 4]
        job.signal(members[1], signal.SIGKILL)
        assert job.wait_for_end() == 1
        assert job.lines[-1].startswith("the job has lost 3 workers, but --respawn is 2. Last, ")

    failures = json.loads((tmp_path / "summary.json").read_text())["failures"]
    assert [(each["worker"], each["rank"]) for each in failures] == [(0, 0), (2, 2), (1, 1)]
    assert all(each["cause"].endswith("was killed by SIGKILL") for each in failures)
    assert [bool(each["seconds_lost"]) for each in failures] == [True, True, False]


def test_a_spare_takes_over_and_is_replaced():
    with start(f"-np 2 --respawn 5 --spares 1 -H {A},{B},{C}") as job:
        members = job.wait_for_members(2)
        for expected in (2, C), (3, A):
            job.signal(members[0], signal.SIGKILL)
            members = job.wait_for_members(2, after=members)
            assert (members[0]["worker"], members[0]["host"]) == expected
        job.finish()


def test_the_ranks_of_a_lost_host_move_to_a_free_one():
    with start(f"-np 3 --respawn 2 -H {A}:2,{B},{C}:2") as job:
        members = job.wait_for_members(3)
        os.kill(members[0]["parent"], signal.SIGKILL)
        members = job.wait_for_members(3, after=members)
        assert places(members) == [(C, 0), (C, 1), (B, 0)]
        job.finish()
        assert "Warning" not in job.output


def test_a_frozen_rank_is_replaced():
    with start("-np 2 --respawn 1 --min-np 1", ROUNDEL_PEER_TIMEOUT=1) as job:
        members = job.wait_for_members(2)
        job.signal(members[1], signal.SIGSTOP)
        assert [each["worker"] for each in job.wait_for_members(2, after=members)] == [0, 2]
        job.finish()
        assert {each["size"] for each in job.events("start")} == {2}


def test_the_job_shrinks_when_it_has_no_respawns_left():
    with start("-np 3 --respawn 1 --min-np 2") as job:
        members = job.wait_for_members(3)
        for size in 3, 2:
            job.signal(members[0], signal.SIGKILL)
            members = job.wait_for_members(size, after=members)
        job.finish()


def test_the_job_shrinks_without_a_host_and_grows_back():
    with start("-np 2 --respawn 9 --min-np 1", (A, B)) as job:
        members = job.wait_for_members(2)
        for hosts in (B,), (B, C), (A, C):
            job.set_hosts(*hosts)
            job.wait_for(lambda hosts=hosts: hosts_in_latest_epoch(job) == set(hosts))
            members = job.wait_for_members(len(hosts), after=members)
        job.finish()


def hosts_in_latest_epoch(job):
    starts = job.events("start")
    return {each["host"] for each in starts if each["epoch"] == starts[-1]["epoch"]}


def test_a_replicated_state_survives_the_loss_of_a_rank_with_its_copy():
    with start("-np 3 --respawn 2") as job:
        members = job.wait_for_members(3)
        job.set_hook(members[1], "init")
        job.signal(members[0], signal.SIGKILL)
        job.wait_for_members(3, after=members)
        job.finish()
        assert "ranks [0] were lost together with the copies of their state" in job.output


def test_all_ranks_go_back_one_commit_if_a_copy_has_not_arrived():
    def main():
        hvd.init()
        state = elastic.ObjectState(step=0, own=np.zeros(100_000))
        starts = []

        @elastic.run
        def count(state):
            starts.append(state.step)
            while state.step < 3:
                state.step += 1
                state.own += hvd.rank() + 1
                if state.step == 2 and os.environ["ROUNDEL_WORKER"] == "1":
                    hold_back_large_sends()
                    state.commit()
                    signal.raise_signal(signal.SIGKILL)
                state.commit()

        count(state)
        return starts, set(state.own)

    results = roundel.run(main, num_proc=2, respawn=1, timeout=HANG_TIMEOUT)
    assert results == [([0, 1], {3}), ([1], {6})]


def hold_back_large_sends():
    from roundel._objects import arrays

    plain = arrays.send_async
    arrays.send_async = lambda array, *rest: array.size < 100_000 and plain(array, *rest)


def test_a_state_that_saves_by_itself_is_refused():
    with ElasticJob("-np 1 --respawn 1") as job:
        assert job.wait_for_end() == 1
        assert "cannot see what CounterState.save keeps" in job.lines[-1]


@pytest.mark.parametrize(
    ("hosts", "keepers"),
    [("a", [0]), ("aaa", [1, 2, 0]), ("aabb", [2, 3, 0, 1]), ("abaa", [1, 0, 1, 1])],
)
def test_copies_go_to_another_host(hosts, keepers):
    assert choose_keepers(hosts) == keepers


def test_a_replacement_that_would_run_an_earlier_call_ends_the_job():
    def main():
        @elastic.run
        def phase(state, number):
            if (number, os.environ["ROUNDEL_WORKER"]) == (2, "0"):
                signal.raise_signal(signal.SIGKILL)
            state.commit()

        hvd.init()
        state = elastic.ObjectState(step=0)
        for number in 1, 2:
            phase(state, number)

    with pytest.raises(RuntimeError, match="do all training in one call"):
        roundel.run(main, num_proc=2, respawn=1, timeout=HANG_TIMEOUT)


def test_a_value_keeps_its_class_from_the_main_script():
    program = """
import enum, os, roundel.numpy as hvd
from roundel.common import elastic
Phase = enum.Enum("Phase", "MAIN")
@elastic.run
def train(state):
    assert state.phase is Phase.MAIN
    if os.environ["ROUNDEL_WORKER"] == "1":
        os.kill(os.getpid(), 9)
    state.commit()
hvd.init()
train(elastic.ObjectState(phase=Phase.MAIN))"""
    with ElasticJob("-np 2 --respawn 1", program=("-c", program)) as job:
        assert job.wait_for_end() == 0
