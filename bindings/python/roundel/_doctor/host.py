"""Describes the host that it runs on."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import importlib.metadata
import os
import platform
import resource
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from roundel import __version__, _native

_PACKAGES = ("numpy", "torch", "tensorflow", "tensorflow-cpu", "keras", "jax", "horovod")
_COMMAND_SECONDS = 20


@dataclass
class Host:
    """What a rank would find on a host. A limit of None means that there is none."""

    python: str
    versions: dict[str, str]
    cores: int
    open_files: int | None
    locked_bytes: int | None
    shared_bytes: int
    """The free space in /dev/shm."""
    interfaces: dict[str, int | None]
    """The nominal Mbit/s of each interface that is up, if the kernel knows it."""
    rdma_devices: list[str]
    has_mpi_plugin: bool
    mpirun: str
    has_nccl_plugin: bool
    gpus: list[str] = field(default_factory=list)
    gpu_error: str = ""
    """Why a program cannot use the GPUs that the host seems to have."""
    nccl: int = 0
    """The version that a rank would load, in NCCL's encoding. Only looked for if there are GPUs."""


def examine_host() -> Host:
    versions = {"Roundel": __version__, "Python": platform.python_version()}
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    host = Host(
        python=sys.executable,
        versions=versions,
        cores=len(os.sched_getaffinity(0)),
        open_files=_limit(resource.getrlimit(resource.RLIMIT_NOFILE)[1]),
        locked_bytes=_limit(resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]),
        shared_bytes=shutil.disk_usage("/dev/shm").free if Path("/dev/shm").is_dir() else 0,
        interfaces=interfaces_in(Path("/sys/class/net")),
        rdma_devices=sorted(each.name for each in Path("/sys/class/infiniband").glob("*")),
        has_mpi_plugin=_native.mpi_built(),
        mpirun=_run("mpirun", "--version")[1].partition("\n")[0],
        has_nccl_plugin=_native.nccl_built() != 0,
    )
    _examine_gpus(host)
    return host


def _limit(value: int) -> int | None:
    return None if value == resource.RLIM_INFINITY else value


def _run(*command: str) -> tuple[bool, str]:
    """Returns whether the command succeeded, and its output, which is empty if it is missing."""
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_COMMAND_SECONDS
        )
    except OSError:
        return False, ""
    except subprocess.TimeoutExpired:
        return False, f"it did not finish within {_COMMAND_SECONDS} s"
    return done.returncode == 0, (done.stdout or done.stderr).strip()


def interfaces_in(folder: Path) -> dict[str, int | None]:
    """Leaves out the members of bonds and bridges, which carry no traffic of their own."""
    found: dict[str, int | None] = {}
    for interface in sorted(folder.glob("*")):
        if interface.name == "lo" or (interface / "master").exists():
            continue
        with contextlib.suppress(OSError, ValueError):
            if (interface / "carrier").read_text().strip() == "1":
                found[interface.name] = None
                speed = int((interface / "speed").read_text())
                found[interface.name] = speed if speed > 0 and _has_hardware(interface) else None
    return found


def _has_hardware(interface: Path) -> bool:
    """Other interfaces, such as Docker's bridge, claim a speed that means nothing."""
    return (interface / "device").exists() or any(map(_has_hardware, interface.glob("lower_*")))


def _examine_gpus(host: Host) -> None:
    works, output = _run("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader")
    if not works:
        host.gpu_error = f"nvidia-smi failed: {output.splitlines()[0]}" if output else ""
        return
    host.gpus = [line.replace(", ", " with driver ") for line in output.splitlines()]
    # A rank uses the NCCL that PyTorch has loaded, so PyTorch comes first here too.
    if "torch" in host.versions:
        host.gpu_error = _torch_error(host.gpus)
    of_pip = Path(_native.__file__).parents[1] / "nvidia/nccl/lib/libnccl.so.2"
    for library in (of_pip.name, str(of_pip)):
        with contextlib.suppress(OSError, AttributeError):
            version = ctypes.c_int()
            ctypes.CDLL(library).ncclGetVersion(ctypes.byref(version))
            host.nccl = version.value
            return


def _torch_error(gpus: list[str]) -> str:
    """Also drops the GPUs that are hidden from PyTorch."""
    try:
        torch = importlib.import_module("torch")
        torch.cuda.init()
        del gpus[torch.cuda.device_count() :]
    except Exception as error:  # noqa: BLE001 - A broken installation can raise anything.
        first_line = str(error).strip().partition("\n")[0]
        return f"PyTorch cannot use them: {first_line}"
    return ""
