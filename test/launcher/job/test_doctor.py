"""roundelrun --doctor on this host, and what it concludes from hosts and links that are made up."""

import re
import shutil
import sys
from dataclasses import replace

import pytest

from jobs import environment, run
from roundel._doctor import findings
from roundel._doctor.host import Host, interfaces_in
from roundel._doctor.links import Link

HEALTHY = Host(
    python="/usr/bin/python3",
    versions={"Roundel": "1.0", "torch": "2.9"},
    cores=8,
    open_files=None,
    locked_bytes=None,
    shared_bytes=1 << 34,
    interfaces={"eth0": 25_000, "eth1": None},
    rdma_devices=["mlx5_0"],
    has_mpi_plugin=True,
    mpirun="",
    has_nccl_plugin=True,
    gpus=["A100"] * 4,
    nccl=22705,
)
SLOTS = {"a": 4, "b": 4}


def test_this_host_is_described_and_its_shared_memory_measured():
    report = run("roundelrun", "--doctor").stdout
    assert re.search(r"Versions +Roundel \d.*, Python 3", report)
    assert re.search(r"Allreduce through shared memory\n.*: 4 B in .*bit/s\n", report)
    assert "Problem" not in report


def test_a_chosen_transport_is_the_one_measured_and_its_error_is_quoted():
    # This Open MPI can send only to itself, which shared memory would not notice.
    env = environment(ROUNDEL_CPU_OPERATIONS="mpi", OMPI_MCA_btl="self", OMPI_MCA_pml="ob1")
    done = run("roundelrun", "--doctor", env=env, check=False)
    assert done.returncode == 1
    assert re.search(r"Problem: an allreduce failed: .*Open MPI said:\n    \S", done.stdout)
    assert "\n  Correct Open MPI's settings" in done.stdout


def test_only_hardware_gives_an_interface_a_speed(tmp_path):
    speeds = {"eth0": 1000, "ens1": 25_000, "bond0": 25_000, "docker0": 10_000, "veth1": 10_000}
    for name, speed in speeds.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "carrier").write_text("1\n")
        (tmp_path / name / "speed").write_text(f"{speed}\n")
    for name in ("eth0", "ens1"):
        (tmp_path / name / "device").mkdir()
    for member, master in (("ens1", "bond0"), ("veth1", "docker0")):
        (tmp_path / member / "master").symlink_to(tmp_path / master)
        (tmp_path / master / f"lower_{member}").symlink_to(tmp_path / member)
    assert interfaces_in(tmp_path) == {"bond0": 25_000, "docker0": None, "eth0": 1000}


def test_a_broken_driver_and_too_many_ranks_are_warnings(tmp_path):
    mock = tmp_path / "nvidia-smi"
    mock.write_text("#!/bin/sh\necho Driver/library version mismatch; exit 18")
    mock.chmod(0o755)
    env = environment(PATH=f"{tmp_path}:{environment()['PATH']}")
    report = run("roundelrun", "--doctor", "-np", 900, sys.executable, "absent.py", env=env).stdout
    assert re.search(r"Warning: .*nvidia-smi failed: Driver/library version mismatch\n", report)
    assert re.search(r"Warning: .*900 ranks would share \d+ cores?\n", report)


def test_a_python_without_roundel_is_named(tmp_path):
    python = shutil.copy("/bin/false", tmp_path / "python3")
    done = run("roundelrun", "--doctor", python, check=False)
    assert done.returncode == 1
    assert f"{python} cannot import Roundel" in done.stderr


def test_healthy_hosts_have_no_findings():
    assert findings.of_hosts({"a": HEALTHY, "b": HEALTHY}, SLOTS) == []


@pytest.mark.parametrize(
    ("change", "is_fatal", "message"),
    [
        ({"open_files": 71}, True, "a: rank 0 needs 72 open files, but its hard limit is 71"),
        ({"shared_bytes": 64 << 20}, False, "a: /dev/shm has only 64 MiB free"),
        ({"locked_bytes": 8 << 20}, False, "a: a process may lock only 8 MiB"),
        ({"gpus": ["A100"]}, False, "a: 4 ranks would share 1 GPU"),
        ({"has_nccl_plugin": False}, False, "a: this Roundel was built without NCCL"),
        ({"nccl": 2708}, False, "a: NCCL is 2.7.8, but CUDA tensors need NCCL 2.18.0"),
        ({"nccl": 22304}, False, "the versions of NCCL differ: 2.23.4 on a; 2.27.5 on b"),
        ({"mpirun": "mpirun (Open MPI) 5.0"}, False, "the versions of mpirun differ: (Open MPI) 5"),
        ({"versions": {"Roundel": "1.0"}}, False, "the versions of torch differ: none on a; 2.9"),
        ({"versions": {"Roundel": "1.1", "torch": "2.9"}}, True, "the versions of Roundel differ"),
        ({"versions": HEALTHY.versions | {"horovod": "0.28"}}, False, "a: Horovod is installed"),
    ],
)
def test_what_is_wrong_with_a_host(change, is_fatal, message):
    first = findings.of_hosts({"a": replace(HEALTHY, **change), "b": HEALTHY}, SLOTS)[0]
    assert first.what.startswith(message)
    assert first.is_fatal == is_fatal


def ring_findings(gigabits, latencies=(2e-5,) * 4, host=HEALTHY):
    links = [
        Link(sorted("abcda"[first : first + 2]), latencies[first], rate * 1e9, ["eth0", "eth0"])
        for first, rate in enumerate(gigabits)
    ]
    return [each.what for each in findings.of_links(links, dict.fromkeys("abcd", host))]


def test_only_the_slow_links_are_named_and_the_host_that_they_share():
    assert ring_findings([20, 9, 18, 20]) == []
    assert ring_findings([20, 20, 20, 20], [2e-5, 2e-5, 2e-5, 4e-3]) == [
        "the link a (eth0) - d (eth0) is slow: 4 B take 4.0 ms, and 20 us at best"
    ]
    assert ring_findings([20, 1, 1, 20]) == [
        "the link b (eth0) - c (eth0) is slow: 1.0 Gbit/s, and the best has 20.0 Gbit/s",
        "the link c (eth0) - d (eth0) is slow: 1.0 Gbit/s, and the best has 20.0 Gbit/s",
        "both links of c are slow, so that host is the likely cause",
    ]


def test_a_faster_interface_that_is_unused_is_named():
    found = ring_findings([1] * 4, host=replace(HEALTHY, interfaces={"eth0": 1000, "ib0": 100_000}))
    assert found[0] == "a sends through eth0 (1.0 Gbit/s), although it has ib0 (100.0 Gbit/s)"
