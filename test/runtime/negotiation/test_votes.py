"""Calls that alternate between votes and the coordinator, because ranks are late or busy."""

import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import roundel.numpy as hvd
from jobs import Job, raised


@pytest.mark.long_except("shm|tcp")
def test_voted_and_coordinated_operations_keep_one_order(shared_job, transport):
    def use():
        rank, pair = hvd.rank(), hvd.add_process_set([0, 2])
        generator = random.Random(rank)

        def on_all(name, offset):
            for step in range(offset, offset + 1000):
                time.sleep(0.007 if generator.random() < 0.01 else 0)
                # With the vote, and after it on the transport.
                values = np.full([3, 3000][step % 2], step + rank)
                assert (hvd.allreduce_(values, name=name, op=hvd.Sum) == 3 * step + 3).all()

        # The root of a broadcast does not wait for the others, so it can vote before they end.
        with ThreadPoolExecutor(2) as pool:
            sums = [pool.submit(on_all, None, 0), pool.submit(on_all, "other", 5000)]
            for step in range(300 if pair.included() else 0):
                time.sleep(generator.random() / 1000)
                assert (hvd.broadcast(np.full(3000, step * rank), 2, "b", pair) == 2 * step).all()
            for each in sums:
                each.result()
        hvd.remove_process_set(pair)

    shared_job(use, size=3, transport=transport)


def test_bursts_are_right_whether_they_are_voted_on_or_not(shared_job, transport):
    def use():
        rank, generator = hvd.rank(), random.Random(hvd.rank())
        for step in range(400):
            order = [2, 1, 0] if step % 7 == rank else [0, 1, 2]
            odd = step % 50 == 0 and rank == 1
            sums = {
                i: hvd.allreduce_async(np.full(2, i + step), name=f"{i}", op=hvd.Sum) for i in order
            }
            time.sleep(generator.choice([0] * 30 + [0.001, 0.007]))
            rows = hvd.allgather_async(np.full(1 + rank * (step % 5 == 0), rank))
            last = hvd.broadcast_async(np.full(2 + odd, rank), 2)
            assert [hvd.synchronize(sums[i])[0] for i in range(3)] == [
                3 * step + 3 * i for i in range(3)
            ]
            assert hvd.synchronize(rows).tolist() == ([0, 1, 2] if step % 5 else [0, 1, 1, 2, 2, 2])
            if step % 50:
                assert hvd.synchronize(last).tolist() == [2, 2]
            else:
                assert raised(hvd.MismatchError, hvd.synchronize, last).ranks == [1]

    shared_job(use, size=3, transport=transport)


def test_a_timeout_names_a_rank_that_stops_after_its_vote():
    def use():
        values = np.ones(1 << 24, np.float32)
        while True:
            try:
                hvd.allreduce_(values, timeout=1)
            except hvd.HorovodInternalError as error:
                return type(error), error.ranks

    # Small outboxes, so that nearly all of the time is spent in the transfer.
    with Job(2, ROUNDEL_STAGING_BYTES=4096) as job:
        job.start(use)
        time.sleep(0.3)
        job.signal(1, signal.SIGSTOP)
        assert job.results([0]) == [(hvd.CollectiveTimeoutError, [1])]


def test_a_late_rank_gets_its_timeout_even_if_the_others_have_gone_on(shared_job):
    def use():
        if hvd.rank() == 1:
            hvd.store.get("gave up")
        raised(hvd.CollectiveTimeoutError, hvd.allreduce, 1, op=hvd.Sum, timeout=hvd.rank() * 60)
        hvd.store.set("gave up", 1)
        total = hvd.allreduce(10, op=hvd.Sum)
        hvd.store.delete("gave up")
        return total

    assert shared_job(use) == [20, 20]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_timeout_does_not_name_a_rank_that_waits_in_a_vote(transport, is_async):
    def use():
        if hvd.rank() == 2:
            hvd.store.get("gave up")
        timeout = 0.18 if hvd.rank() == 0 else None
        if is_async:
            call, argument = hvd.synchronize, hvd.allreduce_async(np.ones(1))
        else:
            call, argument = hvd.allreduce, np.ones(1)
        error = raised(hvd.CollectiveTimeoutError, call, argument, timeout=timeout)
        hvd.store.set("gave up", 1)
        return error.ranks

    with Job(3, transport) as job:
        assert job.run(use) == [[2]] * 3


@pytest.mark.parametrize("count", [2, 8192, 50_000])
def test_a_mismatch_leaves_every_tensor_as_it_was(shared_job, transport, count):
    def use():
        for _ in range(20):
            hvd.barrier()
            values = np.full(count, hvd.rank() + 1.0)
            op = hvd.Max if hvd.rank() == 1 else hvd.Sum
            assert raised(hvd.MismatchError, hvd.allreduce_, values, op=op).ranks == [1]
            assert (values == hvd.rank() + 1).all()

    shared_job(use, size=3, transport=transport)


def test_a_sum_across_hosts_has_the_same_bits_with_and_without_a_vote():
    def use():
        values = np.random.default_rng(hvd.rank()).normal(size=200).astype(np.float16)
        options = {"op": hvd.Average, "prescale_factor": 0.3}
        with_vote = hvd.allreduce(values, **options)
        after_vote = hvd.synchronize(hvd.allreduce_async(values, **options))
        without_vote = hvd.allreduce(values, timeout=50, **options)
        return {each.tobytes() for each in (with_vote, after_vote, without_vote)}

    launcher = ["roundelrun", "-H", "127.0.0.2:2,127.0.0.3:1,127.0.0.4:2"]
    with Job(5, "gloo", launcher=launcher) as job:
        assert len(set().union(*job.run(use))) == 1


def test_equal_parts_of_an_alltoall_are_sent_once_to_each_host():
    def count_sockets():
        links = [str(fd.readlink()) for fd in Path("/proc/self/fd").iterdir() if fd.is_symlink()]
        return sum(link.startswith("socket:") for link in links)

    def exchange(rows):
        rank, ranks = hvd.rank(), np.arange(hvd.size())
        sent = np.repeat(100 * rank + ranks, rows)
        handles = [hvd.alltoall_async(each) for each in (sent, np.repeat(-sent, 2)[::2])]
        expected = np.repeat(100 * ranks + rank, rows)
        assert [hvd.synchronize(each)[0].tolist() for each in handles] == [
            expected.tolist(),
            (-expected).tolist(),
        ]
        return count_sockets()

    launcher = ["roundelrun", "-H", "127.0.0.2:2,127.0.0.3:2,127.0.0.4:2"]
    with Job(6, "gloo", launcher=launcher, ROUNDEL_LOG_LEVEL="debug") as job:
        small = [job.run(exchange, rows) for rows in (0, 1, 1000)][-1]
        large = job.run(exchange, 10_000)
    if "agreed through the coordinator" in job.output:
        pytest.skip("a rank was too late for a vote")
    # Large parts go directly, which also connects each rank to the other rail's two remote ranks.
    assert np.subtract(large, small).tolist() == [2] * 6


@pytest.mark.parametrize("stopped", [0, 1])
@pytest.mark.long_except("0")
def test_a_rank_that_is_stopped_for_less_than_the_peer_timeout_is_no_lost_link(stopped):
    with Job(2, "mpi", ROUNDEL_PEER_TIMEOUT=6) as job:
        job.signal(stopped, signal.SIGSTOP)
        job.start(lambda: hvd.allreduce(1, op=hvd.Sum))
        time.sleep(4.7)
        job.signal(stopped, signal.SIGCONT)
        assert job.results() == [2, 2]


def test_the_stall_deadline_names_a_stopped_rank_if_there_is_no_peer_timeout(transport):
    with Job(2, transport, ROUNDEL_PEER_TIMEOUT=0, ROUNDEL_STALL_SHUTDOWN_TIME_SECONDS=1) as job:
        job.signal(1, signal.SIGSTOP)
        errors = job.run(lambda: raised(hvd.CollectiveTimeoutError, hvd.allreduce, 1), ranks=[0])
        assert errors[0].ranks == [1]
