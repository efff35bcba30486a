"""roundelrun on hosts where ssh, Open MPI or NCCL have settings of the user's or the site's."""

import os
import shutil
import sys

import pytest

from cluster import LOGIN, SSH_PORT
from jobs import ROOT, Job, environment, run

OPEN_MPI_5 = ROOT / "build/openmpi5"
HOSTS = ["-np", 2, "-H", "node1,node2"]


def configure_ssh(cluster, text):
    (cluster.folder / ".ssh").mkdir(exist_ok=True)
    (cluster.folder / ".ssh/config").write_text(text)


def test_a_job_leaves_shared_ssh_connections_open(own_cluster):
    folder = own_cluster.folder
    configure_ssh(
        own_cluster,
        f"""Host node2
            ProxyJump node3
        Host *
            ControlMaster auto
            ControlPath {folder}/%h.socket
            ControlPersist 60
            IdentityFile {folder}/key
            Port {SSH_PORT}
            StrictHostKeyChecking no""",
    )
    launcher = [*own_cluster.roundelrun(), "--gloo", "-H", "node1,node2"]
    with (
        Job(2, "auto", init=False, launcher=launcher) as first,
        Job(2, "auto", init=False, launcher=launcher) as second,
    ):
        assert first.finish() == 0
        assert second.run(lambda: os.uname().nodename) == ["node1", "node2"]
        assert second.finish() == 0

    # A rank may open one too. Stopping a master fails if it has gone.
    run(*own_cluster.roundelrun(), "-np", 1, "ssh", "node1", "true")
    for host in ("node1", "node3"):
        run(*own_cluster.on(LOGIN), "ssh", "-O", "exit", host)


def test_an_unknown_host_key_is_accepted_unless_the_user_forbids_that(cluster, tmp_path):
    known = f"UserKnownHostsFile {tmp_path}/known"
    configure_ssh(cluster, f"{known}\nHost node2\nStrictHostKeyChecking yes")
    try:
        done = run(*cluster.roundelrun(), *HOSTS, "--gloo", "true", check=False)
    finally:
        configure_ssh(cluster, "")
    assert done.stderr.startswith("roundelrun: host node2: ")
    assert "Host key verification failed" in done.stderr
    assert len((tmp_path / "known").read_text().splitlines()) == 1


@pytest.fixture(params=[4, 5])
def mpi_environment(request, tmp_path):
    """Has that version of Open MPI, and `tmp_path` as its home folder."""
    variables = environment(HOME=tmp_path, ROUNDEL_START_TIMEOUT=20)
    if request.param == 5:
        if not OPEN_MPI_5.exists():
            fail = pytest.fail if os.environ.get("REQUIRE_CLUSTER") else pytest.skip
            fail("it needs micromamba")
        variables["PATH"] = variables["PATH"].replace(":", f":{OPEN_MPI_5}/bin:", 1)
    return variables


def write_mca_file(home, text):
    (home / ".openmpi").mkdir()
    (home / ".openmpi/mca-params.conf").write_text(text)


def reduce_over_mpi(cluster, variables, *flags):
    """Returns the launcher's messages, and the bytes that the second host has sent on ib0."""
    program = """if True:
        import numpy as np, roundel.numpy as hvd
        hvd.init()
        assert hvd.mpi_enabled() and (hvd.allreduce(np.ones(125_000), op=hvd.Sum) == 2).all()"""
    before = cluster.bytes_sent("node2", "ib0")
    done = run(*cluster.roundelrun(), *HOSTS, *flags, sys.executable, "-c", program, env=variables)
    assert "<stderr>" not in done.stderr
    return done.stderr, cluster.bytes_sent("node2", "ib0") - before


def test_settings_for_the_ssh_of_mpirun_do_no_harm(cluster, mpi_environment, tmp_path):
    (tmp_path / "hostfile").write_text("worker-0.job slots=1\nworker-1.job slots=1\n")
    write_mca_file(tmp_path, "plm_rsh_args = -p 1\nplm_rsh_agent = false\n")
    mpi_environment |= {
        "OMPI_MCA_orte_default_hostfile": f"{tmp_path}/hostfile",
        "OMPI_MCA_orte_keep_fqdn_hostnames": "true",
        "OMPI_MCA_plm_rsh_agent": "false",
        "OMPI_MCA_plm_rsh_args": "-o ConnectionAttempts=10",
        "PRTE_MCA_plm_ssh_args": "-o ConnectionAttempts=10",
    }
    flags = ["--mpi-args", "-mca plm_rsh_args '-p 1' --mca btl tcp,self"]
    printed, _ = reduce_over_mpi(cluster, mpi_environment, *flags)
    assert "plm_rsh_args in --mpi-args has no effect" in printed


def test_interfaces_in_a_file_of_open_mpi_are_used(cluster, mpi_environment, tmp_path):
    others = "127.0.0.0/8,172.17.0.0/16,10.1.0.0/24"
    write_mca_file(
        tmp_path,
        f"btl_tcp_if_exclude = {others}\nbtl_tcp_disable_family = 6\n"
        f"oob_tcp_if_exclude = {others}\n",
    )
    assert reduce_over_mpi(cluster, mpi_environment)[1] >= 1_000_000


def test_each_host_limits_only_what_its_own_files_leave_open(own_cluster, tmp_path):
    site = shutil.copytree("/etc/openmpi", tmp_path / "site")
    (site / "openmpi-mca-params.conf").write_text("btl_tcp_if_exclude = lo,docker0,ib0\n")
    own_cluster.shell("node2", f"mount --bind {site} /etc/openmpi")
    write_mca_file(tmp_path, "# btl_tcp_if_include = ib0\n")
    variables = environment(HOME=tmp_path, OMPI_MCA_btl_openib_if_include="mlx5_0")
    show = "echo $OMPI_MCA_btl_tcp_if_include/$OMPI_MCA_oob_tcp_if_include"
    done = run(*own_cluster.roundelrun(), *HOSTS, "sh", "-c", show, env=variables)
    assert sorted(done.stdout.split()) == ["[0]<stdout>:eth1/eth1", "[1]<stdout>:/eth2"]


def test_nccl_gets_the_interface_of_the_route_unless_the_user_has_chosen(own_cluster):
    def chosen(*flags, **variables):
        command = [*HOSTS, "--gloo", *flags, "sh", "-c", "echo $NCCL_SOCKET_IFNAME"]
        done = run(*own_cluster.roundelrun(), *command, env=environment(**variables))
        return [line.partition(":")[2] for line in sorted(done.stdout.splitlines())]

    assert chosen() == ["=eth1", "=eth2"]
    assert chosen(NCCL_SOCKET_IFNAME="eth") == ["eth", "eth"]
    assert chosen("--network-interfaces", "ib0", NCCL_SOCKET_IFNAME="eth") == ["ib0", "ib0"]
    (own_cluster.folder / ".nccl.conf").write_text("NCCL_SOCKET_IFNAME=ib\n")
    assert chosen() == ["", ""]
