"""Elastic jobs that cannot go on, and must say why rather than loop or hang."""

import os
import re
import signal
import sys

import cloudpickle
import pytest

import roundel
import roundel.numpy as hvd
from elastic_jobs import A, B, ElasticJob
from jobs import raised, run, state_of
from roundel.common import elastic

cloudpickle.register_pickle_by_value(sys.modules[__name__])
COOLDOWN = "--blacklist-cooldown-range 0.01 0.01"


def training(body, flags=f"-np 2 --min-np 1 {COOLDOWN}", before=""):
    program = f"""if True:
        import numpy as np, roundel.numpy as hvd
        from roundel.common import elastic
        {before}
        hvd.init()
        @elastic.run
        def train(state):
            {body}
        train(elastic.ObjectState())
    """
    return run("roundelrun", *flags.split(), sys.executable, "-c", program, check=False)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (
            "hvd.allreduce(np.ones(hvd.rank() + 1))",
            "MismatchError: unnamed allreduce: shapes differ",
        ),
        ("raise KeyError('boom')", "KeyError: 'boom'"),
    ],
)
def test_a_bug_ends_the_job_at_once(body, words):
    done = training(body)
    assert done.returncode == 1
    assert words in done.stderr.splitlines()[-1]
    assert "elastic epoch 2" not in done.stderr


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("hvd.barrier() if hvd.rank() else 1 / 0", "ZeroDivisionError"),
        ("hvd.abort('a NaN'); hvd.barrier()", "a NaN"),
    ],
)
def test_a_failure_that_comes_back_without_a_commit_ends_the_job(body, words):
    done = training(body, f"-np 2 --min-np 2 {COOLDOWN}")
    assert done.returncode == 1
    assert "failed 3 times without a commit" in done.stderr.splitlines()[-1]
    assert words in done.stderr.splitlines()[-1]


def test_a_commit_before_the_first_step_does_not_hide_a_loop():
    done = training("state.commit(); hvd.abort('a NaN'); hvd.barrier()")
    assert done.returncode == 1
    assert "failed 10 times with at most one commit between" in done.stderr.splitlines()[-1]


def test_a_program_that_cannot_start_ends_the_job():
    done = training("pass", "-np 2 --min-np 1", before="import no_such_module")
    assert done.returncode == 1
    assert "ModuleNotFoundError" in done.stderr.splitlines()[-1]
    done = run("roundelrun", "-np", 1, "--min-np", 1, "no-such-program", check=False)
    assert done.returncode == 1
    assert 'cannot run "no-such-program"' in done.stderr.splitlines()[-1]


def test_a_program_that_is_not_elastic_runs_as_usual():
    program = "import roundel.numpy as hvd; hvd.init(); print(hvd.allreduce(1, op=hvd.Sum))"
    flags = ["-np", 2, "--min-np", 1, "--max-np", 3, "-H", f"{A}:2,{B}:2"]
    assert run("roundelrun", *flags, sys.executable, "-c", program).stdout.count(":3\n") == 3
    assert run("roundelrun", *flags, "echo", "hello").stdout.count("hello") == 3


def test_an_elastic_program_warns_once_if_the_job_is_not_elastic():
    done = training("print('trained')", "-np 3 --reset-limit 1")
    assert done.returncode == 0
    assert done.stdout.count("trained") == 3
    assert done.stderr.count("this job is not elastic") == 1
    assert "--reset-limit has no effect without --min-np" in done.stderr


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--elastic-timeout 0.5", "--min-np is 2, and no more came within the --elastic-timeout"),
        ("--min-np 1 --reset-limit 0", "has used up its --reset-limit of 0"),
    ],
)
def test_a_limit_ends_the_job_with_its_reason(flags, words):
    with ElasticJob(f"-np 2 {flags}", [A, B]) as job:
        job.signal(job.wait_for_members(2)[1], signal.SIGKILL)
        assert job.wait_for_end() == 1
        assert words in job.lines[-1]
        assert f"worker 1 (rank 1 on {B}) was killed by SIGKILL" in job.lines[-1]
        assert "PeerError: the job cannot go on" in job.output


def test_a_wait_names_the_worker_that_has_quit():
    done = training(
        "hvd.barrier() if hvd.rank() else exit()", "-np 2 --min-np 2 --elastic-timeout 0.2"
    )
    assert done.returncode == 1
    assert re.search(r"for more; left: worker 0 .* exited with status 0", done.stderr)


def test_new_workers_never_continue_without_the_state():
    with ElasticJob("-np 1", [A]) as job:
        job.set_hook(job.wait_for_members(1)[0], "sync")
        job.set_hosts(A, B)
        assert job.wait_for_end() == 1
        assert job.lines[-1].startswith("no worker with the state is left")
        assert [each["worker"] for each in job.events("start")] == [0]


def test_a_signal_ends_workers_that_wait_too():
    with ElasticJob("-np 2", [A, B]) as job:
        members = job.wait_for_members(2)
        job.set_hosts(A)
        job.wait_for_line("waiting up to")
        job.launcher.terminate()
        assert job.wait_for_end() == 128 + signal.SIGTERM
        assert job.lines[-1] == "the job was stopped by SIGTERM"
        assert not any(state_of(each["pid"]) for each in members)


def test_run_returns_the_results_of_the_last_epoch():
    def main():
        @elastic.run
        def train(state):
            if hvd.size() == 3 and hvd.rank() == 0:
                signal.raise_signal(signal.SIGKILL)
            hvd.barrier()
            return state.first_rank, hvd.rank(), hvd.size()

        hvd.init()
        return train(elastic.ObjectState(first_rank=hvd.rank()))

    options = {"min_num_proc": 2, "max_num_proc": 3, "reset_limit": 1, "cooldown_range": (99, 99)}
    script = f"echo {A}; echo {B}"
    results = roundel.run(main, num_proc=3, host_discovery_script=script, slots=2, **options)
    assert [result[1:] for result in results] == [(0, 2), (1, 2)]
    assert results[0][0] == results[1][0]


@pytest.mark.parametrize("is_recognised", [True, False])
def test_recovery_from_a_framework_error_resets_process_sets_and_the_store(is_recognised):
    def main():
        sets = [hvd.ProcessSet(ranks) for ranks in ([0], [0, 1], [1, 2])]
        hvd.init(process_sets=sets)
        sets.append(hvd.add_process_set([1]))
        hvd.store.set("key", 1)
        hvd.barrier()

        def train(state):
            if hvd.rank() == 2:
                os._exit(1)
            try:
                hvd.barrier()
            except hvd.PeerError:
                raise LookupError("as the framework has it") from None
            ids = [each.process_set_id for each in sets]
            total = hvd.allreduce(1, op=hvd.Sum, process_set=sets[1])
            return ids, total, hvd.store.add(f"key{'s' * hvd.rank()}", 0)

        def is_recoverable(error):
            return is_recognised and isinstance(error, LookupError)

        return elastic.run(train, is_recoverable=is_recoverable)(elastic.ObjectState())

    if is_recognised:
        assert roundel.run(main, num_proc=3, min_num_proc=2) == [([1, 0, None, None], 2, 0)] * 2
    else:
        raised(RuntimeError, roundel.run, main, num_proc=3, min_num_proc=2, match="no worker with")
