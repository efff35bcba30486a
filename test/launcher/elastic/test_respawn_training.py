"""PyTorch's training ends with the same bits, whatever it loses on the way."""

import functools
import json
import signal

import pytest

from elastic_jobs import A, B
from respawn_chaos import final_states, inject_faults, start, without_faults

STEPS = 30
long = pytest.mark.long


@functools.cache
def expected(kind):
    return without_faults(kind, STEPS, 2)


def kill_after_commit(job, number, worker, point):
    """The worker dies when it next reaches `point`."""
    hook = job.folder / f"{point}.{worker}"
    job.write(f"commit{number}.{worker}", f"Path('{hook}').write_text('os.kill(os.getpid(), 9)')")


@pytest.mark.parametrize("kind", ["horovod", "ddp", "fsdp", pytest.param("zero", marks=long)])
def test_kills_leave_no_trace(kind, tmp_path):
    with start(f"-np 2 --respawn 2 --output-filename {tmp_path}", kind, STEPS) as job:
        kill_after_commit(job, 7, 0, "backward")
        kill_after_commit(job, 14, 1, "copy")
        assert final_states(job) == expected(kind)
        assert sorted(each["step"] for each in job.events("start")) == [0, 0, 7, 7, 14, 14]
    failures = json.loads((tmp_path / "summary.json").read_text())["failures"]
    assert [(each["rank"], each["steps_redone"]) for each in failures] == [(0, 0), (1, 1)]


@pytest.mark.parametrize("kind", ["fsdp", *(pytest.param(k, marks=long) for k in ("ddp", "zero"))])
def test_a_new_job_resumes_from_the_latest_whole_commit_on_the_disk(kind, tmp_path):
    with start("-np 2 --respawn 0", kind, 17, tmp_path) as job:
        final_states(job)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["commit-10", "commit-15"]
    damaged = max((tmp_path / "commit-15").rglob("*"), key=lambda each: each.stat().st_size)
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"x")

    with start("-np 2 --respawn 0", kind, STEPS, tmp_path) as job:
        assert final_states(job) == expected(kind)
        assert [each["step"] for each in job.events("start")] == [10, 10]
        assert f"{damaged.name} does not match its checksum" in job.output


@long
@pytest.mark.parametrize("has_folder", [False, True])
def test_a_shard_that_is_lost_with_its_copy(has_folder, tmp_path):
    with start("-np 3 --respawn 2", "fsdp", STEPS, *[tmp_path] * has_folder) as job:
        kill_after_commit(job, 14, 0, "step")
        job.set_hook({"worker": 1}, "fetch")
        if has_folder:
            assert final_states(job) == without_faults("fsdp", STEPS, 3)
            assert "on the disk" in job.output
        else:
            assert job.wait_for_end() == 1
            assert "ranks [0] were lost together with the copies of their state" in job.lines[-1]


@long
def test_a_sharded_state_needs_respawn():
    with start("-np 2 --min-np 1", "zero", STEPS) as job:
        assert job.wait_for_end() == 1
        assert "needs roundelrun --respawn" in job.lines[-1]


def test_ddp_shrinks_and_grows():
    flags = f"-np 2 --min-np 1 -H {A},{B} --blacklist-cooldown-range 0.1 0.1"
    with start(flags, "ddp", 0) as job:
        members = job.wait_for_members(2)
        job.signal(members[0], signal.SIGKILL)
        job.wait_for_members(2, after=members)
        job.write("finish")
        states = final_states(job)
        assert states[0][1][0] == states[1][1][0]
        assert [each["size"] for each in job.events("start")] == [2, 2, 1, 2, 2]
        assert "Warning" not in job.output


@long
@pytest.mark.parametrize("kind", ["horovod", "ddp", "fsdp"])
def test_random_faults_leave_no_trace(kind):
    inject_faults(kind, seed=1, failures=10)
