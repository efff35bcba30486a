"""What the debug and trace levels tell of an operation's way."""

import re

import numpy as np
import pytest

import roundel.numpy as hvd
from jobs import Job, raised


def logged(function, level, transport="shm", **variables):
    """For each of two ranks, its debug and trace messages."""
    with Job(2, transport, ROUNDEL_LOG_LEVEL=level, **variables) as job:
        job.run(function)
        assert job.finish() == 0
        line = r"\d\d:\d\d:\d\d\.\d{{6}} roundel rank {}: (?:debug|trace): (.*)"
        return [re.findall(line.format(rank), job.output) for rank in range(2)]


def sum_one_tensor():
    hvd.allreduce(np.ones((2, 300), np.float32), name="w")


def test_the_debug_level_tells_each_step_on_each_rank():
    steps = ["submitted, float32 [2, 300] on CPU", "agreed through the coordinator", "done"]
    assert (
        logged(sum_one_tensor, "debug", ROUNDEL_CACHE_CAPACITY=0)
        == [[f'allreduce "w": {s}' for s in steps]] * 2
    )


@pytest.mark.parametrize(
    ("transport", "way"), [("shm", "over shared memory"), ("tcp", "between hosts over TCP")]
)
def test_the_trace_level_adds_the_requests_and_the_batch(transport, way):
    # Without a cache, the ranks do not vote.
    ranks = logged(sum_one_tensor, "trace", transport, ROUNDEL_CACHE_CAPACITY=0)
    for lines in ranks:
        run = f'allreduce "w": runs {way}, in batch 0 of 1 operation and 2400 bytes'
        agreed = 'allreduce "w": agreed through the coordinator'
        assert lines[-3:] == [agreed, run, 'allreduce "w": done']
    request = r'"w": the coordinator has the request of rank (\d)'
    assert [sorted(re.findall(request, "\n".join(lines))) for lines in ranks] == [["0", "1"], []]


def test_repeated_calls_are_agreed_without_the_coordinator(transport):
    def sums():
        # A vote fails if a rank is late, so there are many.
        for _ in range(100):
            hvd.allreduce(np.ones(1), name="small")
            hvd.allreduce(np.ones(1000), name="large")
            hvd.synchronize(hvd.allreduce_async(np.ones(1), name="async"))

    for lines in logged(sums, "debug", transport):
        for name in ("small", "large", "async"):
            steps = [line.split()[2] for line in lines if f'"{name}"' in line]
            assert steps == ["submitted,", "agreed", "done"] * 100
            assert lines.count(f'allreduce "{name}": agreed by a vote') > 90


def test_a_failure_is_logged_with_its_cause_and_a_name_stays_on_its_line():
    def mismatch():
        raised(hvd.MismatchError, hvd.allreduce, np.ones(1 + hvd.rank()), name="a\nb\x1b")

    for lines in logged(mismatch, "debug"):
        assert lines[-1].startswith(r'allreduce "a\x0ab\x1b": failed: shapes differ: rank 0')


def test_the_info_level_logs_no_operation():
    with Job(2, ROUNDEL_LOG_LEVEL="info") as job:
        job.run(sum_one_tensor)
        assert job.finish() == 0
        assert "joined a job of 2" in job.output
        assert '"w"' not in job.output
