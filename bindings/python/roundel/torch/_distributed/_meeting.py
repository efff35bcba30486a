"""Makes a Roundel job of the processes that PyTorch has brought together, however it has."""

import contextlib
import os
import secrets
import socket
from collections.abc import Iterator
from pathlib import Path

from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from roundel import _job, _membership, _native, _place, _torchrun


def join_job(store: Store, rank: int, size: int) -> None:
    if _membership.is_elastic():
        raise NotImplementedError("torch.distributed cannot be used in an elastic roundelrun job")
    if _native.is_initialized():
        if (_place.rank(), _place.size()) != (rank, size):
            raise ValueError(
                f"this process is rank {rank} of {size} to torch.distributed, but rank "
                f"{_place.rank()} of {_place.size()} in the job that Roundel's init() has joined"
            )
        _job.init_for_backend()
        return
    with _environment(_invitation(store, rank, size)):
        _job.init_for_backend()


def _invitation(store: Store, rank: int, size: int) -> dict[str, str]:
    """The variables that `roundelrun` would have given this rank, unless it has."""
    place = {"ROUNDEL_RANK": str(rank), "ROUNDEL_SIZE": str(size)}
    get = os.environ.get
    given = [get("ROUNDEL_RANK", get("RANK")), get("ROUNDEL_SIZE", get("WORLD_SIZE"))]
    is_invited = bool(get("ROUNDEL_RENDEZVOUS")) and given == list(place.values())

    # torchrun's store outlives both a destroyed group and a restart of the ranks.
    restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
    attempt = store.add(f"roundel/{restart}/attempts/{rank}", 1)
    store = PrefixStore(f"roundel/{restart}/{attempt}", store)
    store.set(str(rank), f"{is_invited:d} {_machine()}")
    if rank == 0:
        answers = {store.get(str(each)).decode() for each in range(size)}
        invited, machines = zip(*map(str.split, answers), strict=True)
        is_needed = "0" in invited
        store.set("place", _choose_place(store, len(set(machines))) if is_needed else "")
    if not (chosen := store.get("place").decode()):
        return {}
    address, token = chosen.split()
    # An agent would be that of a roundelrun around this job.
    return place | {"ROUNDEL_RENDEZVOUS": address, "ROUNDEL_JOB_TOKEN": token, "ROUNDEL_AGENT": ""}


def _machine() -> str:
    """The same for processes that can reach each other's Unix sockets."""
    kernel = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{kernel}/{Path('/proc/self/ns/net').stat().st_ino}"


def _choose_place(store: Store, machines: int) -> str:
    token = secrets.token_hex(16)
    if machines == 1:
        return f"@roundel-{secrets.token_hex(16)} {token}"
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    host = store.host if isinstance(store, TCPStore) else socket.gethostname()
    return f"{_torchrun.address(host, _torchrun.reserve_port())} {token}"


@contextlib.contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    """Only for a while, or the program's children would take themselves for this rank."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)
