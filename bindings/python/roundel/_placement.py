"""Makes one job of workers that Ray or Spark has placed, with the variables of roundelrun."""

from __future__ import annotations

import fcntl
import functools
import ipaddress
import secrets
import socket
import struct
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from roundel import _native
from roundel._compat import zip_strict
from roundel._rendezvous import tcp_address

GRACE_SECONDS = 3.0
"""How long a driver that has only errors about a lost rank waits for that rank's own error."""
_SIOCGIFADDR = 0x8915


@dataclass(frozen=True)
class Location:
    """Where a worker runs, and where the others would find it if it became rank 0."""

    hostname: str
    machine: str
    address: str
    port: int
    store_port: int
    gpus: tuple[str, ...]

    @classmethod
    def here(cls, address: str, gpus: Iterable[object], interfaces: Sequence[str]) -> Location:
        """`address` is the engine's for this host. One of the `interfaces`, if any, replaces it."""
        port, store_port = _reserved_ports()
        return cls(
            hostname=socket.gethostname(),
            machine=_native.machine_id(),
            address=_address_on(interfaces) if interfaces else address,
            port=port,
            store_port=store_port,
            gpus=tuple(map(str, gpus)),
        )


@functools.cache
def _reserved_ports() -> tuple[int, int]:
    """Holds a port for the rendezvous and one for PyTorch's store, until the process ends."""
    holder = socket.socket()
    holder.bind(("", 0))
    # PyTorch binds with this option. Set earlier, it would let the kernel pick a reserved port.
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    store_port = holder.getsockname()[1]
    holder.detach()
    return _native.reserve_port(), store_port


class HostNames:
    """Gives each machine a name of its own, although containers may share their hostname."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._uses: Counter[str] = Counter()

    def of(self, location: Location) -> str:
        if location.machine not in self._names:
            self._uses[location.hostname] += 1
            count = self._uses[location.hostname]
            self._names[location.machine] = location.hostname + (f"-{count}" if count > 1 else "")
        return self._names[location.machine]


def interface_names(nics: str | Iterable[str] | None) -> tuple[str, ...]:
    names = nics.split(",") if isinstance(nics, str) else nics or ()
    return tuple(sorted(filter(None, map(str.strip, names))))


def interface_variables(interfaces: Sequence[str]) -> dict[str, str]:
    names = ("ROUNDEL_NETWORK_INTERFACES", "NCCL_SOCKET_IFNAME")
    return dict.fromkeys(names, ",".join(interfaces)) if interfaces else {}


def _address_on(interfaces: Sequence[str]) -> str:
    with socket.socket() as probe:
        for name in interfaces:
            try:
                answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", name.encode()))
            except OSError:
                continue
            return str(ipaddress.IPv4Address(answer[20:24]))
    listed = ", ".join(interfaces)
    raise ValueError(f"{socket.gethostname()} has no IPv4 address on the interfaces {listed}")


def rank_order(locations: Sequence[Location]) -> list[int]:
    """Returns the workers' indices in an order that gives each host consecutive ranks."""
    hosts: dict[str, list[int]] = {}
    for index, location in enumerate(locations):
        hosts.setdefault(location.machine, []).append(index)
    return [index for indices in hosts.values() for index in indices]


def rank_variables(hosts: Sequence[str]) -> list[dict[str, str]]:
    """Returns the position of each rank in the job, given the name of its host."""
    local_sizes = Counter(hosts)
    on_host: Counter[str] = Counter()
    with_local_rank: Counter[int] = Counter()
    positions = []
    for host in hosts:
        local_rank = on_host[host]
        positions.append((host, local_rank, with_local_rank[local_rank]))
        on_host[host] += 1
        with_local_rank[local_rank] += 1

    def variables(rank: int, host: str, local_rank: int, cross_rank: int) -> dict[str, str]:
        values = {
            "RANK": rank,
            "SIZE": len(hosts),
            "LOCAL_RANK": local_rank,
            "LOCAL_SIZE": local_sizes[host],
            "CROSS_RANK": cross_rank,
            "CROSS_SIZE": with_local_rank[local_rank],
            "HOSTNAME": host,
        }
        prefixes = ("ROUNDEL", "HOROVOD")
        return {f"{each}_{name}": str(value) for each in prefixes for name, value in values.items()}

    return [variables(rank, *position) for rank, position in enumerate(positions)]


def rendezvous_variables(locations: Sequence[Location]) -> dict[str, str]:
    """Returns rank 0's address, and a new token. `locations` are in rank order."""
    first = locations[0]
    is_one_machine = all(each.machine == first.machine for each in locations)
    unix_socket = f"@roundel-{secrets.token_hex(16)}"
    address = unix_socket if is_one_machine else tcp_address(first.address, first.port)
    return {"ROUNDEL_RENDEZVOUS": address, "ROUNDEL_JOB_TOKEN": secrets.token_hex(16)}


def job_variables(locations: Sequence[Location]) -> list[dict[str, str]]:
    """Returns each rank's variables for a job of fixed size. `locations` are in rank order."""
    hosts = list(map(HostNames().of, locations))
    numbers = {host: number for number, host in enumerate(dict.fromkeys(hosts))}
    gpus: dict[str, dict[str, None]] = {host: {} for host in numbers}
    for host, location in zip_strict(hosts, locations):
        gpus[host].update(dict.fromkeys(location.gpus))
    shared = rendezvous_variables(locations) | {
        "WORLD_SIZE": str(len(locations)),
        "MASTER_ADDR": locations[0].address,
        "MASTER_PORT": str(locations[0].store_port),
    }
    ranks = rank_variables(hosts)
    for host, own in zip_strict(hosts, ranks):
        own.update(
            shared,
            RANK=own["ROUNDEL_RANK"],
            LOCAL_RANK=own["ROUNDEL_LOCAL_RANK"],
            LOCAL_WORLD_SIZE=own["ROUNDEL_LOCAL_SIZE"],
            GROUP_RANK=str(numbers[host]),
        )
        # Programs choose their GPU by local rank, and NCCL needs to see the host's other ones.
        if gpus[host]:
            own["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[host])
    return ranks
