"""Decides what is wrong with the hosts and links, and what to do about it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from roundel._doctor import text
from roundel._doctor.host import Host
from roundel._doctor.links import Link

_OTHER_FILES = 64
"""What `init` demands of rank 0, beyond a file for each rank."""
_OLDEST_NCCL = 21800
_MIN_SHARED_BYTES = 256 << 20
_MIN_LOCKED_BYTES = 1 << 30
_SLOW_FACTOR = 3
_SLOW_BITS_PER_SECOND = 0.5e9
_SLOW_LATENCY = 1e-3

_REMEDIES = {
    "ssh ": "Check that ssh logs in without a password. -p and -i give its port and key.",
    "has no roundelrun": "Install Roundel there, at the same path as on this host.",
    "but the launcher is": "Install the same version of Roundel on all hosts.",
    "No module named": "Install this version of Roundel in that Python, or name another Python.",
    "cannot enter": "Start the job in a folder that all hosts have.",
    "cannot run": "Install that program at the same path on all hosts.",
    "network interface": "Give --network-interfaces a name that each host has.",
    "did not answer": "Check that the host is up, or allow more time with --start-timeout.",
    "cannot use MPI": "Put the same Open MPI first in PATH on all hosts, or use TCP with --gloo.",
    "Open MPI said": "Correct Open MPI's settings, or use TCP with --gloo.",
}
"""The remedy for each part of a message. The last that matches is the most specific."""


class Finding(NamedTuple):
    is_fatal: bool
    """Whether a job would fail, rather than be slow or at risk."""
    what: str
    remedy: str


def of_failed_job(cause: str, default_remedy: str) -> Finding:
    remedies = [remedy for part, remedy in _REMEDIES.items() if part in cause]
    return Finding(True, cause, remedies[-1] if remedies else default_remedy)


def of_hosts(hosts: Mapping[str, Host], slots: Mapping[str, int]) -> list[Finding]:
    """A finding that several hosts share is given once, with all their names."""
    names = defaultdict(list)
    for name, host in hosts.items():
        ranks_served = sum(slots.values()) if name == next(iter(slots)) else 0
        for finding in (*_of_limits(host, slots[name], ranks_served), *_of_gpus(host, slots[name])):
            names[finding].append(name)
        if "horovod" in host.versions:
            what = "Horovod is installed, so `import horovod` may not give Roundel"
            remedy = "Run `pip uninstall horovod`, and then install roundel-horovod."
            names[Finding(False, what, remedy)].append(name)
    shared = [each._replace(what=f"{', '.join(on)}: {each.what}") for each, on in names.items()]
    return [*shared, *_of_differences(hosts)]


def _of_limits(host: Host, slots: int, ranks_served: int) -> Iterator[Finding]:
    needed = ranks_served + _OTHER_FILES
    if ranks_served and host.open_files is not None and host.open_files < needed:
        what = f"rank 0 needs {needed} open files, but its hard limit is {host.open_files}"
        yield Finding(True, what, "Raise `nofile` in /etc/security/limits.conf.")
    if slots > host.cores:
        what = f"{slots} ranks would share {text.count(host.cores, 'core')}"
        yield Finding(False, what, "Give the host fewer slots.")
    if host.shared_bytes < _MIN_SHARED_BYTES:
        what = f"/dev/shm has only {text.size(host.shared_bytes)} free"
        remedy = "Open MPI, NCCL and PyTorch's data loaders need more. Docker has --shm-size."
        yield Finding(False, what, remedy)
    locked = host.locked_bytes
    if host.rdma_devices and locked is not None and locked < _MIN_LOCKED_BYTES:
        what = f"a process may lock only {text.size(locked)} of memory, too little for RDMA"
        yield Finding(False, what, "Set `memlock` to unlimited in /etc/security/limits.conf.")


def _of_gpus(host: Host, slots: int) -> Iterator[Finding]:
    # None of these is fatal, because the job may use only the CPU.
    if host.gpu_error:
        remedy = "Install a driver and a PyTorch that have matching versions of CUDA."
        yield Finding(False, f"the GPUs do not work: {host.gpu_error}", remedy)
    if not host.gpus:
        return
    if not host.has_nccl_plugin:
        what = "this Roundel was built without NCCL, so it refuses CUDA tensors"
        yield Finding(False, what, "Install Roundel again where CUDA's and NCCL's headers are.")
    if host.nccl < _OLDEST_NCCL:
        found = f"NCCL is {text.nccl(host.nccl)}" if host.nccl else "there is no libnccl.so.2"
        what = f"{found}, but CUDA tensors need NCCL {text.nccl(_OLDEST_NCCL)} or later"
        yield Finding(False, what, "Install PyTorch 2.1 or later for CUDA, which includes it.")
    if slots > len(host.gpus):
        what = f"{slots} ranks would share {text.count(len(host.gpus), 'GPU')}, which NCCL refuses"
        yield Finding(False, what, "Give the host one slot for each GPU.")


def _of_differences(hosts: Mapping[str, Host]) -> Iterator[Finding]:
    versions = {name: dict(host.versions) for name, host in hosts.items()}
    for name, host in hosts.items():
        if host.mpirun:
            versions[name]["mpirun"] = host.mpirun.removeprefix("mpirun ")
        if any(each.gpus for each in hosts.values()):
            versions[name]["NCCL"] = text.nccl(host.nccl) if host.nccl else "none"
    for package in dict.fromkeys(package for each in versions.values() for package in each):
        names = defaultdict(list)
        for name, each in versions.items():
            names[each.get(package, "none")].append(name)
        if len(names) > 1:
            parts = "; ".join(f"{version} on {', '.join(on)}" for version, on in names.items())
            what = f"the versions of {package} differ: {parts}"
            yield Finding(package == "Roundel", what, "Install the same version on all hosts.")


def of_links(links: Sequence[Link], hosts: Mapping[str, Host]) -> Iterator[Finding]:
    best_rate = max(link.bits_per_second for link in links)
    best_latency = min(link.latency for link in links)
    slow = []
    for link in links:
        if link.bits_per_second < best_rate / _SLOW_FACTOR:
            symptom = f"{text.rate(link.bits_per_second)}, and the best has {text.rate(best_rate)}"
        elif link.latency > max(_SLOW_LATENCY, best_latency * _SLOW_FACTOR**2):
            symptom = f"4 B take {text.time(link.latency)}, and {text.time(best_latency)} at best"
        elif link.bits_per_second < _SLOW_BITS_PER_SECOND:
            symptom = text.rate(link.bits_per_second)
        else:
            continue
        slow.append(link)
        what = f"the link {text.ends(link)} is slow: {symptom}"
        yield Finding(False, what, "Check its cables, its switch ports and the load on both hosts.")

    for name in dict.fromkeys(name for link in links for name in link.hosts):
        own = [link for link in links if name in link.hosts]
        if len(own) == 2 and len(slow) < len(links) and all(link in slow for link in own):
            what = f"both links of {name} are slow, so that host is the likely cause"
            yield Finding(False, what, f"Check {name}'s network card, or leave the host out.")
        used = own[0].interfaces[own[0].hosts.index(name)]
        yield from _of_unused_interface(name, hosts[name], used)


def _of_unused_interface(name: str, host: Host, used: str | None) -> Iterator[Finding]:
    speeds = {interface: speed for interface, speed in host.interfaces.items() if speed}
    if used not in speeds:
        return
    fastest = max(speeds, key=speeds.__getitem__)
    if speeds[fastest] >= _SLOW_FACTOR * speeds[used]:
        rates = [text.rate(speeds[each] * 1e6) for each in (used, fastest)]
        what = f"{name} sends through {used} ({rates[0]}), although it has {fastest} ({rates[1]})"
        yield Finding(False, what, f"If it joins the hosts, pass --network-interfaces {fastest}.")
