"""Puts the doctor's measurements into words."""

from __future__ import annotations

from collections import Counter

from roundel._compat import zip_strict
from roundel._doctor.host import Host
from roundel._doctor.links import Link


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def size(value: int | None) -> str:
    if value is None:
        return "unlimited"
    return f"{value / 2**30:.1f} GiB" if value >= 2**30 else f"{value / 2**20:.3g} MiB"


def rate(bits: float) -> str:
    return f"{bits / 1e9:.1f} Gbit/s" if bits >= 1e9 else f"{bits / 1e6:.0f} Mbit/s"


def time(seconds: float) -> str:
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} us"


def nccl(version: int) -> str:
    major, rest = divmod(version, 10_000 if version >= 10_000 else 1000)
    return f"{major}.{rest // 100}.{rest % 100}"


def ends(link: Link) -> str:
    return " - ".join(
        f"{host} ({interface})" if interface else host
        for host, interface in zip_strict(link.hosts, link.interfaces)
    )


def describe_link(link: Link) -> str:
    return f"  {ends(link)}: 4 B in {time(link.latency)}, {rate(link.bits_per_second)}"


def describe_host(host: Host) -> str:
    """Leaves out what varies from moment to moment, so that like hosts get the same text."""
    mpi = host.mpirun or "no mpirun in PATH"
    gpus = [f"{number} x {name}" for name, number in Counter(host.gpus).items()]
    plugin = "built in" if host.has_nccl_plugin else "not built in"
    networks = [
        f"{name} ({rate(speed * 1e6)})" if speed else name
        for name, speed in host.interfaces.items()
    ]
    networks += [f"{name} (RDMA)" for name in host.rdma_devices]
    rows = {
        "Python": host.python,
        "Versions": ", ".join(f"{name} {version}" for name, version in host.versions.items()),
        "Transports": f"shared memory, TCP{f', MPI: {mpi}' if host.has_mpi_plugin else ''}",
        "GPUs": ", ".join(gpus) or "none",
        "NCCL": f"support is {plugin}{f', and loads {nccl(host.nccl)}' if host.nccl else ''}",
        "Networks": ", ".join(networks) or "only loopback",
        "Limits": f"{count(host.cores, 'core')}, {host.open_files or 'unlimited'} open files, "
        f"{size(host.locked_bytes)} of locked memory",
    }
    return "\n".join(f"  {title:<11} {row}" for title, row in rows.items())
