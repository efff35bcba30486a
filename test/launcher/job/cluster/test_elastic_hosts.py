"""Elastic jobs over real ssh, between hosts that are namespaces."""

import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from elastic_jobs import ElasticJob
from jobs import ROOT, environment, run, wait_until


def hosts_of(members):
    return [each["host"] for each in members]


def last_accuracy(output):
    return float(re.findall(r"test accuracy ([\d.]+)", output)[-1])


@pytest.mark.long
def test_fashion_mnist_is_learnt_while_hosts_come_and_go(own_large_cluster):
    cluster = own_large_cluster
    program = [ROOT / "test/support/audited_example.py", "--epochs", "2"]
    hosts = cluster.names.copy()
    example = [sys.executable, ROOT / "examples/elastic_fashion_mnist.py", "--epochs", 2]
    with (
        ElasticJob("-np 3 --min-np 1", hosts[:3], program, cluster, ROUNDEL_PEER_TIMEOUT=2) as job,
        ThreadPoolExecutor() as executor,
    ):
        members = job.wait_for_members(3)
        cluster.kill(members[0]["host"])
        job.wait_for_members(2)

        job.set_hosts(*hosts)
        members = job.wait_for_members(4)
        # The processors are idle while the job waits for its timeouts.
        alone = executor.submit(run, *example, env=environment(OMP_NUM_THREADS=1))
        job.signal(members[1], signal.SIGSTOP)
        members = job.wait_for_members(3, after=members)

        # Rank 0 is cut off, and its successor dies just before it broadcasts the state.
        job.set_hook(members[1], "sync")
        cluster.cut(members[0]["host"])
        assert hosts_of(job.wait_for_members(1)) == hosts_of(members[2:])
        job.finish()
        print(*job.lines, sep="\n")
        assert [each["uses"] for each in job.events("audit")] == [[1], [2]]
        accuracy = last_accuracy(job.output)
    wait_until(lambda: not any(map(cluster.processes, cluster.names)), 15)

    undisturbed = last_accuracy(alone.result().stdout)
    print(f"accuracy {accuracy}, undisturbed {undisturbed}")
    assert undisturbed >= 0.84
    assert abs(accuracy - undisturbed) <= 0.01


@pytest.mark.long
def test_a_host_that_only_the_launcher_can_reach_is_left_out(own_cluster):
    hosts = [*own_cluster.names, "no-such-host"]
    flags = "-np 3 --min-np 2 --start-timeout 5"
    with ElasticJob(flags, hosts, cluster=own_cluster, ROUNDEL_PEER_TIMEOUT=2) as job:
        members = job.wait_for_members(3)
        own_cluster.cut(members[0]["host"], "iifname != lo tcp dport != 2222")
        assert hosts_of(job.wait_for_members(2)) == hosts_of(members[1:])
        job.finish()
        assert job.lines[0].startswith("host no-such-host cannot join: ssh exited with status 255")
