"""Jobs with more hosts and ranks than the other tests have."""

import os

import numpy as np
import pytest

import roundel.numpy as hvd
from jobs import Job

pytestmark = pytest.mark.long


def job_on(cluster, slots, network):
    hosts = ",".join(f"{name}:{slots}" for name in cluster.names)
    launcher = [*cluster.roundelrun(), "-H", hosts, network, "--start-timeout", "170"]
    return Job(len(cluster.names) * slots, "auto", launcher=launcher)


def check_sums():
    rank, size = hvd.rank(), hvd.size()
    # With the vote, and by each of the three algorithms.
    for count in (1, 3000, 300_001, 5_000_000):
        pattern = np.arange(count, dtype=np.int32) % 1000
        assert (
            hvd.allreduce(pattern + rank, op=hvd.Sum) == size * pattern + sum(range(size))
        ).all()


def test_128_ranks_on_16_hosts(new_cluster, network):
    def use():
        check_sums()
        rank, size = hvd.rank(), hvd.size()
        ranks = np.arange(size)
        for count in (1, 700):
            assert (hvd.allgather(np.full(count, rank)) == np.repeat(ranks, count)).all()
            rows = np.repeat(ranks * size + rank, count)
            assert (hvd.alltoall(rows) == np.repeat(rank * size + ranks, count)).all()
            assert (hvd.reducescatter(rows, op=hvd.Sum) == rank * size**2 + ranks.sum()).all()
        assert (hvd.allgather(np.full(rank, rank)) == np.repeat(ranks, ranks)).all()
        for count in (1, 3000, 1_000_000):
            assert (hvd.broadcast(np.arange(count) + rank, 77) == np.arange(count) + 77).all()
        return hvd.local_size(), hvd.cross_size()

    with new_cluster(16) as cluster, job_on(cluster, 8, network) as job:
        assert job.run(use) == [(8, 16)] * 128
        assert job.finish() == 0


def test_a_rank_connects_to_few_of_48_hosts(new_cluster):
    def count_sockets():
        files = (each.path for each in os.scandir("/proc/self/fd"))
        return sum(os.readlink(path).startswith("socket:") for path in files)  # noqa: PTH115

    with new_cluster(48) as cluster, job_on(cluster, 1, "--gloo") as job:
        job.run(check_sums)
        counts = job.run(count_sockets)
        print("sockets:", counts)
        assert max(counts[1:]) <= 24
