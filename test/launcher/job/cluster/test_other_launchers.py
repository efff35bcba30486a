"""The same script under mpirun, srun and torchrun, on one host and on two."""

import subprocess
import sys

import pytest

from cluster import SSH_PORT
from jobs import HANG_TIMEOUT, environment, run, wait_until

SCRIPT = """if True:
    import os, numpy as np, roundel.numpy as hvd
    for _ in range(2):
        hvd.init()
        total = hvd.allreduce(np.full(300_000, hvd.rank()), op=hvd.Sum)
        line = f"{hvd.rank()} of {hvd.size()}, {hvd.local_size()} here: {set(total.tolist())}"
        line += " with MPI" * hvd.mpi_enabled()
        hvd.barrier()
        hvd.shutdown()
    os.write(1, f"{line}\\n".encode())
"""
PROGRAM = [sys.executable, "-c", SCRIPT]


def expected(here, suffix=""):
    return [f"{rank} of 4, {here} here: {{6}}{suffix}" for rank in range(4)]


def test_mpirun(cluster):
    ssh = f"-p {SSH_PORT} -i {cluster.folder}/key -o StrictHostKeyChecking=no"
    mpirun = ["mpirun", "--allow-run-as-root", "-H", "node1:2,node2:2", "--bind-to", "none"]
    mpirun += ["--mca", "plm_rsh_args", ssh, "--mca", "oob_tcp_if_include", "ib0"]
    mpirun += ["--mca", "btl_tcp_if_include", "ib0"]
    lines = run(*cluster.on("node1"), *mpirun, *PROGRAM).stdout.splitlines()
    assert sorted(line for line in lines if line != "Welcome") == expected(2, " with MPI")


@pytest.mark.parametrize("hosts", [1, 2])
def test_torchrun(cluster, hosts):
    flags = [f"--nnodes={hosts}", f"--nproc-per-node={4 // hosts}", "--master-addr=node1"]
    agents = [
        subprocess.Popen(
            [
                *cluster.on(f"node{index + 1}"),
                "torchrun",
                *flags,
                f"--node-rank={index}",
                "--no-python",
                *PROGRAM,
            ],
            env=environment(),
            stdout=subprocess.PIPE,
            text=True,
        )
        for index in range(hosts)
    ]
    output = "".join(agent.communicate(timeout=HANG_TIMEOUT)[0] for agent in agents)
    assert sorted(output.splitlines()) == expected(4 // hosts)


SLURM_CONF = """
ClusterName=test
SlurmctldHost=node3(10.1.0.3)
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/pgid
StateSaveLocation=/run/slurm
SlurmdSpoolDir=/run/slurmd
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SchedulerParameters=bf_interval=1
NodeName=node[1-2] NodeAddr=10.1.0.[1-2] CPUs=4
PartitionName=all Nodes=ALL Default=YES
"""


def test_srun(own_cluster):
    conf = own_cluster.folder / "slurm.conf"
    conf.write_text(SLURM_CONF)
    conf.with_name("cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    for host, daemon in (("node3", "slurmctld"), ("node1", "slurmd"), ("node2", "slurmd")):
        own_cluster.shell(host, f"SLURM_CONF={conf} {daemon} > /dev/null")
    env = environment(SLURM_CONF=conf, HOME=own_cluster.folder)

    def slurm(*command):
        return run(*own_cluster.on("node3"), *command, env=env).stdout

    wait_until(lambda: slurm("sinfo", "-h", "-o", "%D %t") == "2 idle\n")
    assert sorted(slurm("srun", "-N1", "-n4", *PROGRAM).splitlines()) == expected(4)
    assert sorted(
        slurm("srun", "-N2", "--ntasks-per-node=2", "-m", "cyclic", *PROGRAM).splitlines()
    ) == expected(2)
    # Slurm sorts its list of nodes, so rank 0 is not on the first.
    arbitrary = ["-n4", "-m", "arbitrary", "-w", "node2,node1,node1,node2"]
    heterogeneous = ["-n2", "-w", "node2", ":", "-n2", "-w", "node1"]
    for placement in (arbitrary, heterogeneous):
        assert sorted(slurm("srun", *placement, *PROGRAM).splitlines()) == expected(2)
    assert (own_cluster.folder / ".roundel-key").stat().st_mode & 0o777 == 0o600
