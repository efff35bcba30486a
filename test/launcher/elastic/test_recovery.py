"""Jobs that lose and gain workers. `ElasticJob.finish` checks that no commit was lost."""

import json
import signal
import sys
import textwrap

import pytest

from elastic_chaos import inject_faults
from elastic_jobs import COUNTER, A, B, C, D, ElasticJob
from jobs import environment, run, state_of, wait_until

COOLDOWN = "--blacklist-cooldown-range 0.05 0.05"


def workers(members):
    return [each["worker"] for each in members]


def test_each_change_of_hosts_is_printed_on_one_line(tmp_path):
    with ElasticJob(f"-np 3 --min-np 2 --output-filename {tmp_path}", [A, B, C]) as job:
        first = job.wait_for_members(3)
        job.signal(first[0], signal.SIGKILL)
        second = job.wait_for_members(2)
        assert [each["pid"] for each in second] == [each["pid"] for each in first[1:]]
        job.set_hosts(A, B, C, f"{D}:2")
        job.wait_for_members(4)
        job.set_hosts(C, f"{D}:2")
        job.wait_for_members(3, after=second)
        job.finish()
        assert job.lines == [
            f"elastic epoch 1: 3 ranks on 3 hosts, led by worker 0 (rank 0 on {A})",
            f"worker 0 (rank 0 on {A}) was killed by SIGKILL; {A} gets no new workers",
            f"elastic epoch 2: 2 ranks on 2 hosts, led by worker 1 (rank 0 on {B})",
            f"elastic epoch 3: 4 ranks on 3 hosts, led by worker 1 (rank 0 on {B}); "
            f"joined: worker 3 ({D}), worker 4 ({D})",
            f"elastic epoch 4: 3 ranks on 2 hosts, led by worker 2 (rank 0 on {C}); "
            f"left: worker 1 (rank 0 on {B})",
        ]
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["epochs"], summary["members"]) == (4, [2, 3, 4])
    assert [each["exit_status"] for each in summary["ranks"]] == [None, 0, 0, 0, 0]
    assert '"end"' in (tmp_path / "rank.4/stdout").read_text()


def test_on_one_host_a_new_worker_is_never_rank_zero():
    with ElasticJob(f"-np 3 --min-np 1 {COOLDOWN}") as job:
        members = job.wait_for_members(3)
        job.signal(members[1], signal.SIGKILL)
        members = job.wait_for_members(3, after=members)
        assert workers(members) == [0, 3, 2], "the new worker takes the free local rank"
        job.signal(members[0], signal.SIGKILL)
        assert workers(job.wait_for_members(3, after=members)) == [3, 4, 2]
        job.finish()


@pytest.mark.parametrize("point", ["init", "sync"])
def test_the_next_rank_zero_is_lost_during_the_recovery(point):
    # With no start timeout, only the launcher's cancellation ends the other ranks' wait in init.
    with ElasticJob("-np 4 --min-np 1 --start-timeout 0", [A, B, f"{C}:2"]) as job:
        members = job.wait_for_members(4)
        job.set_hook(members[1], point)
        job.set_hook(members[0], "save")
        assert workers(job.wait_for_members(2)) == [2, 3]
        job.finish()


@pytest.mark.parametrize(
    ("action", "deadline", "words"),
    [
        (signal.SIGSTOP, "ROUNDEL_PEER_TIMEOUT", "froze"),
        ("time.sleep(999)", "ROUNDEL_STALL_SHUTDOWN_TIME_SECONDS", "did not call it"),
    ],
)
def test_a_worker_that_is_frozen_or_stuck_is_killed(action, deadline, words):
    with ElasticJob("-np 3 --min-np 1", [A, B, C], **{deadline: 2}) as job:
        members = job.wait_for_members(3)
        job.set_hook(members[1], "step", action)
        assert workers(job.wait_for_members(2)) == [0, 2]
        wait_until(lambda: not state_of(members[1]["pid"]))
        assert job.lines[1].startswith(f"worker 1 (rank 1 on {B})")
        assert words in job.lines[1]
        job.finish()


def test_a_rank_of_an_old_epoch_is_refused():
    with ElasticJob("-np 3 --min-np 1", [A, B, C]) as job:
        members = job.wait_for_members(3)
        note = "Path(os.environ['CONTROL_FOLDER'], '{}').write_text(json.dumps(dict(os.environ)))"
        job.set_hook(members[1], "step", note.format("old"))
        job.wait_for((job.folder / "old").exists)
        # While the next epoch's rank 0 waits for rank 1, a process with the old token connects.
        wait = "\nwhile not flag_is_set('go'): time.sleep(0.01)"
        job.set_hook(members[1], "init", note.format("new") + wait)
        job.signal(members[2], signal.SIGKILL)
        job.wait_for(lambda: (job.folder / "new").exists() and (job.folder / "new").read_text())
        old, new = (json.loads((job.folder / name).read_text()) for name in ("old", "new"))
        place = {name: new[name] for name in ("ROUNDEL_RANK", "ROUNDEL_SIZE")}
        address = new["ROUNDEL_RENDEZVOUS"]
        stale = environment(
            **place,
            ROUNDEL_RENDEZVOUS=address,
            ROUNDEL_JOB_TOKEN=old["ROUNDEL_JOB_TOKEN"],
            ROUNDEL_START_TIMEOUT=1,
        )
        job.wait_for(lambda: address in open_unix_sockets())
        program = "import roundel.numpy as hvd; hvd.init()"
        assert (
            "PeerError: init" in run(sys.executable, "-c", program, env=stale, check=False).stderr
        )
        job.write("go")
        assert [each["epoch"] for each in job.wait_for_members(2)] == [2, 2]
        job.finish()


def open_unix_sockets():
    return run("cat", "/proc/net/unix").stdout


def test_the_state_is_handed_over_when_all_hosts_are_replaced():
    with ElasticJob("-np 2 --max-np 2", [A, B]) as job:
        job.wait_for_members(2)
        job.set_hosts(C, D)
        job.wait_for_line("elastic epoch 3")
        job.finish()
        assert sorted(each["host"] for each in job.events("end")) == [C, D]


def test_rank_zero_is_replaced_if_it_dies_after_the_others_have_returned():
    with ElasticJob("-np 2 --min-np 1") as job:
        members = job.wait_for_members(2)
        job.set_hook(members[0], "end", "time.sleep(999)")
        job.write("finish")
        job.wait_for(lambda: job.events("end"))
        job.signal(members[0], signal.SIGKILL)
        job.finish()
        assert [(each["worker"], each["rank"]) for each in job.events("end")] == [(1, 1), (1, 0)]


def test_the_job_survives_a_new_worker_with_other_settings():
    with ElasticJob("-np 1", [A]) as job:
        members = job.wait_for_members(1)
        job.set_hook({"worker": 1}, "init", "os.environ['ROUNDEL_DETERMINISTIC'] = '1'")
        job.set_hosts(A, B)
        job.wait_for_line("the values of ROUNDEL_DETERMINISTIC differ")
        assert workers(job.wait_for_members(1, after=members)) == [0]
        job.finish()


def counter_after(code):
    """Returns a counter program that runs `code` between `init` and its elastic function."""
    start = (
        f"import sys; sys.path.insert(0, {str(COUNTER.parent)!r}); from elastic_counter import *"
    )
    return "-c", f"{start}\nhvd.init()\n{textwrap.dedent(code)}\nmain()"


def test_the_job_survives_a_new_worker_that_communicates_before_its_elastic_function():
    program = counter_after("hvd.broadcast_object(0)")
    with ElasticJob("-np 1", [A], program, ROUNDEL_DEADLOCK_TIMEOUT=0.2) as job:
        members = job.wait_for_members(1)
        job.set_hosts(A, B)
        job.wait_for_line("DeadlockError")
        assert workers(job.wait_for_members(1, after=members)) == [0]
        job.finish()


def test_a_change_that_one_elastic_call_misses_comes_in_the_next():
    program = counter_after("""
        from roundel._membership import _has_arrived
        @elastic.run
        def wait_for_notice(state):
            print_event("waiting")
            while not _has_arrived(): time.sleep(0.01)
        wait_for_notice(elastic.ObjectState())
    """)
    with ElasticJob("-np 2 --min-np 1", [A, B], program) as job:
        job.wait_for(lambda: job.events("waiting"))
        job.set_hosts(A)
        job.wait_for_members(1)
        job.finish()


def test_a_worker_that_is_lost_between_two_elastic_calls_is_replaced():
    program = counter_after("""
        worker = int(os.environ["ROUNDEL_WORKER"])
        if worker < 2: elastic.run(id)(elastic.ObjectState())
        if worker == 1: os.kill(os.getpid(), 9)
    """)
    with ElasticJob("-np 2 --blacklist-cooldown-range 0.5 0.5", [A, B], program) as job:
        assert workers(job.wait_for_members(2)) == [0, 2]
        job.finish()


def test_below_the_minimum_the_job_waits_for_a_host():
    with ElasticJob("-np 2", [A, B]) as job:
        members = job.wait_for_members(2)
        job.signal(members[0], signal.SIGKILL)
        job.wait_for_line("the job has 1 worker, but --min-np is 2; waiting up to 600 s")
        job.set_hosts(A, B, C)
        assert workers(job.wait_for_members(2, after=members)) == [1, 2]
        job.finish()


def test_a_cooldown_doubles_up_to_its_limit():
    with ElasticJob("-np 2 --min-np 1 --blacklist-cooldown-range 0.1 0.3", [A, B]) as job:
        members = None
        for _ in range(3):
            members = job.wait_for_members(2, after=members)
            job.signal(members[1], signal.SIGKILL)
        job.wait_for_members(2, after=members)
        job.finish()
        bans = [line.rpartition(" for ")[2] for line in job.lines if "no new workers" in line]
        assert bans == ["0.1 s", "0.2 s", "0.3 s"]


def test_a_short_run_of_random_faults():
    counts, _ = inject_faults(seed=159, failures=5)
    assert len(counts) == 5, "this seed injects five different faults"
