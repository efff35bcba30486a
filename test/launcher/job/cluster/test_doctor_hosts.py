"""roundelrun --doctor between hosts that are namespaces."""

import re

import pytest

from jobs import run, wait_until

HOSTS = ["--doctor", "-H", "node1,node2,node3"]


@pytest.mark.long_except("gloo")
def test_the_slow_links_are_named_with_their_interfaces(own_cluster, network):
    own_cluster.limit_rate("node3", "eth3", "50mbit")
    report = run(*own_cluster.roundelrun(), *HOSTS, network).stdout
    print(report)
    assert re.search(r"\n  node1 \(eth1\) - node2 \(eth2\): 4 B in ", report)
    for other in (1, 2):
        assert f"Warning: the link node{other} (eth{other}) - node3 (eth3) is slow" in report
    wait_until(lambda: not any(map(own_cluster.processes, own_cluster.names)))


def test_a_broken_host_does_not_hide_the_others(own_cluster):
    own_cluster.shell("node2", "kill $(cat /run/sshd.pid)")
    flags = ["--gloo", "--network-interfaces", "ib0"]
    done = run(*own_cluster.roundelrun(), *HOSTS, *flags, check=False)
    print(done.stdout)
    assert done.returncode == 1
    assert re.search(r"Problem: host node2: .*Connection refused\n  Check that ssh", done.stdout)
    assert "\n  node1 (ib0) - node3 (ib0): 4 B in " in done.stdout
    assert "Found 1 problem and" in done.stdout


def test_an_elastic_job_is_measured_over_tcp_and_a_machine_with_two_names_once(cluster):
    flags = ["-H", "node1,node2,[fd00::1]", "-np", 3, "--min-np", 2]
    report = run(*cluster.roundelrun(), "--doctor", *flags).stdout
    assert "and TCP between them\n" in report
    assert re.findall("  (.*): 4 B in ", report) == ["node1 (eth1) - node2 (eth2)"]


@pytest.mark.long
def test_a_firewall_that_lets_only_ssh_through_is_a_problem(own_cluster):
    own_cluster.cut("node1", "iifname != lo tcp dport != 2222")
    done = run(*own_cluster.roundelrun(), *HOSTS, "--start-timeout", 10, check=False)
    print(done.stdout)
    assert done.returncode == 1
    assert "Problem: an allreduce failed: host node2: " in done.stdout
    assert "Let the hosts reach each other on all TCP ports" in done.stdout
