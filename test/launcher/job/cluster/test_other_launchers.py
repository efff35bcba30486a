"""The same script under mpirun, Slurm, torchrun and Kubeflow's operators."""

import functools
import re
import shutil
import subprocess
import sys

import pytest
import yaml

from cluster import LOGIN, SSH_PORT, SSHD
from jobs import HANG_TIMEOUT, ROOT, environment, run, wait_until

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
EXAMPLES = ROOT / "examples/clusters"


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

    output = own_cluster.folder / "batch.out"
    # --wait would take a minute, because these hosts have no init that reaps orphans.
    slurm("sbatch", f"--output={output}", EXAMPLES / "train.sbatch", *PROGRAM)
    wait_until(lambda: output.exists() and output.read_text().count("\n") >= 4)
    assert sorted(output.read_text().splitlines()) == expected(2)


def add_dns_name(cluster, host, name):
    for each in (LOGIN, *cluster.names):
        with (cluster.folder / f"hosts.{each}").open("a") as file:
            file.write(f"10.1.0.{host.removeprefix('node')} {name}\n")


def container_of(replica):
    return replica["template"]["spec"]["containers"][0]


def variables_of(container):
    return {each["name"]: each["value"] for each in container["env"]}


def test_the_mpijob_with_what_its_operator_provides(own_cluster):
    """Follows pkg/controller/mpi_job_controller.go in kubeflow/mpi-operator."""
    spec = yaml.safe_load((EXAMPLES / "mpijob.yaml").read_text())["spec"]
    home, slots = own_cluster.folder, spec["slotsPerWorker"]
    with (home / "hostfile").open("w") as hostfile:
        for index in range(spec["mpiReplicaSpecs"]["Worker"]["replicas"]):
            name = f"train-worker-{index}.train.default.svc"
            add_dns_name(own_cluster, f"node{index + 1}", name)
            hostfile.write(f"{name} slots={slots}\n")
    (home / "train.py").write_text(SCRIPT)
    (home / ".ssh").mkdir()
    shutil.copy(home / "key", home / ".ssh/id_rsa")
    launcher, worker = (container_of(spec["mpiReplicaSpecs"][k]) for k in ("Launcher", "Worker"))
    for host in ("node1", "node2"):
        # The image would have the host's key, and the operator mounts the authorized one.
        keys = f" -h {home}/host_key -o AuthorizedKeysFile={home}/key.pub -f /dev/null"
        script = worker["command"][-1].replace("/usr/sbin/sshd", str(SSHD)) + keys
        own_cluster.shell(host, f"({script}) > /dev/null 2>&1 &")
        probe = f"ss -Hltn sport = {worker['readinessProbe']['tcpSocket']['port']}"
        wait_until(functools.partial(own_cluster.shell, host, probe))
    # As in the operator's base image, the default port is another.
    (home / ".ssh/config").write_text("Port 2200\n")
    # The key's folder is a Secret, so ssh cannot record the hosts' keys in it.
    own_cluster.shell(LOGIN, f"mount --bind -o ro {home}/.ssh {home}/.ssh")
    env = environment(
        K_MPI_JOB_ROLE="launcher",
        OMPI_MCA_orte_keep_fqdn_hostnames="true",
        OMPI_MCA_orte_default_hostfile="/etc/mpi/hostfile",
        OMPI_MCA_orte_set_default_slots=slots,
        OMPI_MCA_plm_rsh_args="-o ConnectionAttempts=10",
        NVIDIA_VISIBLE_DEVICES="",
        NVIDIA_DRIVER_CAPABILITIES="",
        **variables_of(launcher),
    )
    command = [word.replace("/etc/mpi", str(home)) for word in launcher["command"]]
    output = run(*own_cluster.on(LOGIN), *command, env=env, cwd=home).stdout
    assert sorted(re.findall("<stdout>:(.*)", output)) == expected(2, " with MPI")


@pytest.mark.parametrize("launcher", ["torchrun", "none"])
@pytest.mark.long_except("none")
def test_the_pytorchjob_with_what_its_operator_provides(own_cluster, launcher):
    """Follows pkg/controller.v1/pytorch/envvar.go in kubeflow/training-operator."""
    spec = yaml.safe_load((EXAMPLES / "pytorchjob.yaml").read_text())["spec"]
    replicas = [spec["pytorchReplicaSpecs"][kind] for kind in ("Master", "Worker")]
    containers = [container_of(each) for each in replicas for _ in range(each["replicas"])]
    commands = [each["command"] for each in containers]
    ranks_per_pod = int(spec["nprocPerNode"])
    if launcher == "none":
        commands, ranks_per_pod = [["python", "train.py"]] * len(commands), 1
    size = len(commands) * ranks_per_pod
    add_dns_name(own_cluster, "node1", "train-master-0")
    (own_cluster.folder / "train.py").write_text(SCRIPT)

    def start_pod(index, command):
        env = environment(
            PYTHONUNBUFFERED=0,
            MASTER_ADDR="train-master-0",
            MASTER_PORT=23456,
            WORLD_SIZE=size,
            RANK=index,
            PET_NPROC_PER_NODE=ranks_per_pod,
            PET_NODE_RANK=index,
            PET_NNODES=len(commands),
            **variables_of(containers[index]),
        )
        words = [re.sub(r"\$\((\w+)\)", lambda found: env[found[1]], word) for word in command]
        return subprocess.Popen(
            [*own_cluster.on(f"node{index + 1}"), *words],
            env=env,
            cwd=own_cluster.folder,
            stdout=subprocess.PIPE,
            text=True,
        )

    pods = [start_pod(index, command) for index, command in enumerate(commands)]
    output = "".join(pod.communicate(timeout=HANG_TIMEOUT)[0] for pod in pods)
    assert sorted(output.splitlines()) == [
        f"{rank} of {size}, {ranks_per_pod} here: {{{sum(range(size))}}}" for rank in range(size)
    ]
    assert [pod.returncode for pod in pods] == [0] * len(pods)
