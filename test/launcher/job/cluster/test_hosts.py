"""roundelrun over real ssh, between hosts that are namespaces."""

import json
import os
import re
import shutil
import signal
import sys
import time

import numpy as np
import pytest

import roundel.numpy as hvd
from cluster import LOGIN, SSH_PORT
from jobs import ROOT, Job, environment, raised, run, wait_until

MIB = 1 << 20
OPEN_MPI_5 = (ROOT / "build/openmpi5").resolve()


def job_on(cluster, hosts, *flags, where=LOGIN, **variables):
    size = sum(int(host.rpartition(":")[2]) for host in hosts.split(","))
    return Job(
        size, "auto", launcher=[*cluster.roundelrun(where), "-H", hosts, *flags], **variables
    )


def assert_nothing_is_left(cluster):
    wait_until(lambda: not any(map(cluster.processes, cluster.names)), 15)


def total(count=1):
    result = hvd.allreduce(np.full(count, hvd.rank() + 1, np.float32), op=hvd.Sum)
    assert (result == result[0]).all()
    return int(result[0])


@pytest.mark.long
def test_fashion_mnist_is_learnt_on_two_hosts_with_two_ranks_each(cluster, network, tmp_path):
    flags = ["-np", 4, "-H", "node1:2,node2:2", "--output-filename", tmp_path, "--timeout", 170]
    # MPI is the default.
    flags += [network] if network == "--gloo" else []
    example = [sys.executable, ROOT / "examples/pytorch_fashion_mnist.py"]
    done = run(*cluster.roundelrun("node1"), *flags, *example)

    log = (tmp_path / "rank.0/stdout").read_text()
    print(log)
    accuracy, loss = re.findall(r"accuracy ([\d.]+), cross entropy ([\d.]+)", log)[-1]
    assert float(accuracy) >= 0.84
    assert float(loss) <= 0.45
    assert log == done.stdout
    assert (tmp_path / "rank.3/stderr").read_text() == ""
    between = "Open MPI 4" if network == "--mpi" else "TCP"
    assert f"shared memory within hosts and {between}" in done.stderr.splitlines()[0]
    ranks = json.loads((tmp_path / "summary.json").read_text())["ranks"]
    assert [rank["host"] for rank in ranks] == ["node1", "node1", "node2", "node2"]
    assert_nothing_is_left(cluster)


def test_uneven_slots(cluster, network):
    def place():
        gathered = hvd.allgather(np.full(100_000 * hvd.rank(), hvd.rank()))
        assert (gathered == np.repeat(range(6), 100_000 * np.arange(6))).all()
        assert not hvd.is_homogeneous()
        assert hvd.mpi_enabled() == (network == "--mpi")
        numbers = hvd.local_rank(), hvd.local_size(), hvd.cross_rank(), hvd.cross_size()
        return os.uname().nodename, *numbers, total(), total(3_000_001)

    # The hosts are not in the order of their names, and the launcher's host is not the first.
    with job_on(cluster, "node3:1,node1:2,node2:3", network, where="node1") as job:
        assert job.run(place) == [
            ("node3", 0, 1, 0, 3, 21, 21),
            ("node1", 0, 2, 1, 3, 21, 21),
            ("node1", 1, 2, 0, 2, 21, 21),
            ("node2", 0, 3, 2, 3, 21, 21),
            ("node2", 1, 3, 1, 2, 21, 21),
            ("node2", 2, 3, 0, 1, 21, 21),
        ]
        assert job.finish() == 0
        assert len(job.output.splitlines()) == 1


@pytest.mark.parametrize(
    ("hosts", "min_ratio"), [("node1:2,node2:2", 1), ("node1:1,node2:2,node3:1", 4 / 3)]
)
def test_an_allreduce_uses_the_chosen_interface_and_sends_the_fewest_bytes(
    cluster, network, hosts, min_ratio
):
    with job_on(cluster, hosts, network, "--network-interfaces", "ib0,ib7") as job:
        before = cluster.bytes_sent("node2", "ib0")
        assert job.run(total, 16 * MIB // 4) == [10] * 4
        assert 1 <= (cluster.bytes_sent("node2", "ib0") - before) / (min_ratio * 16 * MIB) <= 1.1


@pytest.mark.parametrize(
    ("flags", "limit"),
    [
        ([], "528384"),
        (["-x", "OMPI_MCA_btl_tcp_eager_limit=70000"], "70000"),
        (["--mpi-args=--mca btl_tcp_eager_limit 80000"], "80000"),
    ],
)
def test_open_mpi_gets_a_larger_eager_limit_unless_the_user_sets_one(cluster, flags, limit):
    flags = ["-np", 2, "-H", "node1,node2", "--mpi", *flags]
    done = run(*cluster.roundelrun(), *flags, "printenv", "OMPI_MCA_btl_tcp_eager_limit")
    assert [line.split(":")[1] for line in done.stdout.splitlines()] == [limit] * 2


def test_a_job_runs_with_only_ipv6(own_cluster):
    for host in own_cluster.names:
        own_cluster.shell(host, "ip -4 address flush scope global")
    with job_on(own_cluster, "[fd00::1]:1,[fd00::2]:2") as job:
        assert job.run(total, 100_000) == [6] * 3
        assert "and TCP between them (not Open MPI: the route is IPv6" in job.output


def test_one_machine_by_name_and_by_address_is_one_host(cluster):
    with job_on(cluster, "node1:1,node2:1,10.1.0.1:1,[fd00::1]:1", "--gloo") as job:
        assert job.run(lambda: (hvd.local_rank(), total())) == [(0, 10), (1, 10), (2, 10), (0, 10)]


def test_arguments_and_variables_arrive_unchanged(cluster, network, tmp_path):
    words = ["a b", "'\"", "$HOME", "$(touch x)", "`id`", "*", ":", "", "-np", "\n", "é\udcff"]
    values = {
        "BASH_FUNC_greet%%": '() {  echo "$1"\n}',
        "OMPI_MCA_odd": "$(id) 'x",
        "OF_X": "a=$b c",
    }
    seen = f"[sys.argv[1:], [*map(os.getenv, {list(values)})], os.getcwd()]"
    program = f"import os, sys; print(ascii({seen}))"
    folder = tmp_path / "it's $here"
    folder.mkdir()
    env = environment(**values)
    flags = ["-np", 2, "-H", "node1,node2", network, "-x", f"OF_X={env.pop('OF_X')}"]
    done = run(*cluster.roundelrun(), *flags, "python", "-c", program, *words, env=env, cwd=folder)
    expected = ascii([words, list(values.values()), str(folder)])
    assert sorted(done.stdout.splitlines()) == [f"[{rank}]<stdout>:{expected}" for rank in (0, 1)]


def test_a_job_timeout_ends_all_hosts(cluster, network, tmp_path):
    flags = ["-np", 2, "-H", "node1,node2", network, "--timeout", 2, "--output-filename", tmp_path]
    done = run(*cluster.roundelrun(), *flags, "sh", "-c", "sleep 999 & sleep 999", check=False)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert done.returncode == summary["exit_status"] == 124
    assert summary["first_cause"] == "the job ran for longer than its --timeout of 2 s"
    assert_nothing_is_left(cluster)


def test_nothing_is_left_on_any_host_if_the_launcher_is_killed(cluster, network):
    with job_on(cluster, "node1:1,node2:1", network) as job:
        job.start(lambda: os.system("setsid sleep 999 & sleep 999"))
        wait_until(lambda: cluster.processes("node2").count("sleep") == 2)
        job.launcher.send_signal(signal.SIGKILL)
        assert_nothing_is_left(cluster)


def reduce_until_it_fails():
    return raised(hvd.PeerError, lambda: [total(300_000) for _ in iter(int, 1)])


@pytest.mark.parametrize("victim", ["node1", "node2"])
@pytest.mark.parametrize("fault", ["cut", "kill"])
@pytest.mark.long_except("mpi-kill-node1|mpi-cut-node2|gloo-cut-node1|gloo-kill-node2")
def test_a_lost_host_is_named_and_leaves_nothing(own_cluster, network, fault, victim):
    lost, others = ([0, 1], [2, 3]) if victim == "node1" else ([2, 3], [0, 1])
    with job_on(own_cluster, "node1:2,node2:2", network, ROUNDEL_PEER_TIMEOUT=2) as job:
        job.start(reduce_until_it_fails)
        time.sleep(0.2)
        getattr(own_cluster, fault)(victim)
        for error in job.results(others):
            assert set(error.ranks) <= set(lost)
            assert f"({victim}) " in str(error)
        if fault == "cut":
            assert all(set(error.ranks) <= set(others) for error in job.results(lost))
        assert job.launcher.wait(60) == 1
        assert f"host {victim} is lost" in job.output.splitlines()[-1]
        assert_nothing_is_left(own_cluster)


@pytest.mark.parametrize("is_used_before", [False, True])
@pytest.mark.long_except("mpi-True|gloo-False")
def test_a_cut_link_between_two_hosts_that_both_reach_rank_0_is_named(
    own_cluster, network, is_used_before
):
    def use():
        return raised(hvd.PeerError, lambda: [hvd.alltoall(np.ones(3000)) for _ in iter(int, 1)])

    hosts = "node1:1,node2:1,node3:1"
    with job_on(own_cluster, hosts, network, ROUNDEL_PEER_TIMEOUT=2) as job:
        if is_used_before:
            job.start(use)
            time.sleep(0.2)
        own_cluster.cut("node2", "ip saddr { 10.1.0.3, 10.2.0.3 }")
        for error in job.results() if is_used_before else job.run(use):
            assert error.ranks == [1, 2]
            assert re.search(r"\(node[23]\) lost its link to rank . \(node[23]\)", str(error))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (
            "ip address flush dev eth2; ip address add 10.1.0.2/32 dev eth2",
            "did not answer within 2 s",
        ),
        (
            "kill $(cat /run/sshd.pid)",
            f"ssh said: ssh: connect to host node2 port {SSH_PORT}: Connection refused",
        ),
        ("mount --bind /dev/null {key}.pub", "Permission denied"),
        ("mount -t tmpfs tmpfs {bin}", "it has no roundelrun, at "),
        ("mount --bind {old} {bin}/roundelrun", "it has Roundel 0.0.1, but the launcher is"),
        ("mount --bind /dev/null /usr/bin/yes", 'cannot run "yes": No such file'),
        ("mount -t tmpfs tmpfs {here}/..", "cannot enter "),
        (
            "nft 'table inet t {{ chain c {{ type filter hook output priority 0; "
            "tcp sport != 2222 drop; }}; }}'",
            "cannot reach the first host (10.1.0.1:",
        ),
    ],
)
def test_a_host_that_cannot_take_part_is_named(own_cluster, damage, words, tmp_path):
    old = own_cluster.folder / "old"
    old.write_text("#!/bin/sh\nprintf '\\nroundel-agent 0.0.1\\n'; cat")
    old.chmod(0o755)
    (here := tmp_path / "here").mkdir()
    installed = os.path.dirname(shutil.which("roundelrun", path=environment()["PATH"]))  # noqa: PTH120
    own_cluster.shell(
        "node2", damage.format(key=own_cluster.folder / "key", bin=installed, old=old, here=here)
    )
    flags = ["-np", 2, "-H", "node1,node2", "--start-timeout", 2]
    done = run(*own_cluster.roundelrun(), *flags, "yes", check=False, cwd=here)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith("roundelrun: host node2: ")
    assert words in done.stderr
    assert_nothing_is_left(own_cluster)


def test_an_unsupported_mpi_is_reported_and_falls_back_to_tcp(cluster, tmp_path):
    (tmp_path / "mpirun").write_text("#!/bin/sh\necho 'HYDRA build details:'")
    (tmp_path / "mpirun").chmod(0o755)
    path = f"{tmp_path}:{environment()['PATH']}"
    with job_on(cluster, "node1:1,node2:1", PATH=path) as job:
        assert job.run(total) == [3, 3]
        assert "TCP between them (not Open MPI: on node1, mpirun is not Open MPI" in job.output
    flags = ["--mpi", "-np", 2, "-H", "node1,node2", "true"]
    done = run(*cluster.roundelrun(), *flags, env=environment(PATH=path), check=False)
    assert (done.returncode, done.stderr.count("cannot use MPI")) == (1, 1)


def test_open_mpi_5(cluster):
    def use():
        with open("/proc/self/maps") as maps:  # noqa: PTH123
            libraries = set(re.findall(r"(\S+)/libmpi\.so", maps.read()))
        return total(1_000_000), libraries

    if not OPEN_MPI_5.exists():
        (pytest.fail if os.environ.get("REQUIRE_CLUSTER") else pytest.skip)("it needs micromamba")
    with job_on(
        cluster,
        "node2:1,node1:2",
        PATH=f"{environment()['PATH']}".replace(":", f":{OPEN_MPI_5}/bin:", 1),
    ) as job:
        assert job.run(use) == [(6, {f"{OPEN_MPI_5}/lib"})] * 3
        assert job.finish() == 0
        assert re.match(r"roundelrun: .* Open MPI 5\S+ between them\n", job.output)
        # mpirun itself may warn that it has lost a harmless race with its own child.
        assert "<stderr>" not in job.output
    assert_nothing_is_left(cluster)


def test_run_needs_no_shared_files(own_cluster):
    program = f"""if True:
        import os, roundel
        def work(payload):
            return os.uname().nodename, len(payload), b"x" * 3_000_000
        results = roundel.run(work, [b"y" * 5_000_000], num_proc=2, hosts="node1:1,node2:1",
                              ssh_port={SSH_PORT}, ssh_identity_file="{own_cluster.folder}/key")
        print([(host, given, len(made)) for host, given, made in results])
    """
    private = own_cluster.folder / "private"
    private.mkdir()
    own_cluster.shell(LOGIN, f"mount -t tmpfs tmpfs {private}")
    done = run(*own_cluster.on(LOGIN), "python", "-c", program, env=environment(TMPDIR=private))
    assert done.stdout == "[('node1', 5000000, 3000000), ('node2', 5000000, 3000000)]\n"


def test_group_rank_numbers_hosts_of_different_sizes(cluster):
    flags = ["-np", 3, "-H", "node1:1,node2:2", "--gloo"]
    done = run(*cluster.roundelrun(), *flags, "sh", "-c", "echo $RANK/$GROUP_RANK")
    assert sorted(line[-3:] for line in done.stdout.splitlines()) == ["0/0", "1/1", "2/1"]


@pytest.mark.long
def test_the_torch_backend_is_replaced_on_remote_hosts(cluster, network):
    program = """if True:
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.all_reduce(total := torch.ones(1))
        print(dist.get_backend(), total.item())
    """
    flags = ["-np", 2, "-H", "node1,node2", network, "--torch-backend", "roundel"]
    done = run(*cluster.roundelrun(), *flags, sys.executable, "-c", program)
    assert done.stdout.count("roundel 2.0") == 2
    assert "had no effect" not in done.stderr
