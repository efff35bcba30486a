"""Agrees on the job's rendezvous address and token through PyTorch's key-value store.

Rank 0 chooses both and publishes them in the store. Every rank then passes them to the runtime in
the environment variables that roundelrun would have set. PyTorch is imported only when needed.
"""

import contextlib
import datetime
import importlib
import os
import secrets
import socket
from collections.abc import Callable, Iterator
from typing import Any

from roundel import _native
from roundel.common.exceptions import PeerError

_open_stores: list[object] = []
"""Kept until exit, because rank 0 may be the store's server."""


def configure_for_torchrun() -> None:
    """Sets ROUNDEL_RENDEZVOUS and ROUNDEL_JOB_TOKEN for a torchrun job on several hosts.

    torchrun names rank 0's host and a port, but its store occupies that port, so rank 0 reserves
    another. On one host this does nothing, because the runtime derives an address by itself.
    """
    get = os.environ.get
    is_on_one_host = get("WORLD_SIZE", "1") in ("1", get("LOCAL_WORLD_SIZE"))
    has_store = get("RANK") and get("MASTER_ADDR") and get("MASTER_PORT")
    if is_on_one_host or not has_store or get("ROUNDEL_RENDEZVOUS"):
        return
    # Scripts under srun or mpirun often set PyTorch's variables too. Prefer the launcher's own.
    has_other = get("SLURM_STEP_NUM_TASKS", "1") != "1" or get("PMIX_NAMESPACE") or get("PMI_FD")
    if has_other and not get("TORCHELASTIC_RUN_ID"):
        return

    host = os.environ["MASTER_ADDR"]
    seconds = float(get("ROUNDEL_START_TIMEOUT") or get("HOROVOD_START_TIMEOUT") or 30)
    timeout = datetime.timedelta(seconds=min(seconds or 1e8, 1e8))
    try:
        distributed = importlib.import_module("torch.distributed")
        store, rank, _ = next(distributed.rendezvous("env://", timeout=timeout))
        _open_stores.append(store)
        # Only the port is shared, because each host may know rank 0's host by a different name.
        port, token = _broadcast(store, _key_prefix(), rank, lambda: str(_native.reserve_port()))
    except RuntimeError as error:
        server = f"{host}:{os.environ['MASTER_PORT']}"
        message = (
            f"init: rank 0 did not call init, or its store at {server} is out of reach: {error}"
        )
        raise PeerError(message, ranks=[0]) from None
    os.environ["ROUNDEL_RENDEZVOUS"] = _tcp_address(host, port)
    os.environ.setdefault("ROUNDEL_JOB_TOKEN", token)


@contextlib.contextmanager
def configured_from(store: Any, rank: int, size: int) -> Iterator[None]:
    """Sets the variables that make one job of the ranks of a `torch.distributed` group.

    All ranks must enter it. It restores the environment afterwards, or the program's child
    processes would take themselves for this rank.
    """
    variables = _agree_on_variables(store, rank, size)
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


def _agree_on_variables(store: Any, rank: int, size: int) -> dict[str, str]:
    """Returns no variables if every rank's environment already describes the same job."""
    variables = {"ROUNDEL_RANK": str(rank), "ROUNDEL_SIZE": str(size)}
    get = os.environ.get
    given = [get("ROUNDEL_RANK", get("RANK")), get("ROUNDEL_SIZE", get("WORLD_SIZE"))]
    is_configured = bool(get("ROUNDEL_RENDEZVOUS")) and given == list(variables.values())

    # The store can outlive a destroyed group, so each attempt needs fresh keys.
    attempt = store.add(f"{_key_prefix()}/attempts/{rank}", 1)
    prefix = f"{_key_prefix()}/{attempt}"
    store.set(f"{prefix}/{rank}", f"{is_configured:d} {_native.machine_id()}")

    def choose_address() -> str | None:
        answers = [store.get(f"{prefix}/{each}").split(maxsplit=1) for each in range(size)]
        configured, machines = map(set, zip(*answers, strict=True))
        if b"0" not in configured:
            return None
        if len(machines) == 1:
            return f"@roundel-{secrets.token_hex(16)}"
        return _tcp_address(_host_of(store), _native.reserve_port())

    if not (chosen := _broadcast(store, f"{prefix}/address", rank, choose_address)):
        return {}
    variables["ROUNDEL_RENDEZVOUS"], variables["ROUNDEL_JOB_TOKEN"] = chosen
    # An inherited agent belongs to an enclosing roundelrun job, not to this one.
    return variables | {"ROUNDEL_AGENT": ""}


def _broadcast(store: Any, key: str, rank: int, choose: Callable[[], str | None]) -> list[str]:
    """Returns what `choose` gives on rank 0 and a new token, or an empty list if it gives None."""
    if rank == 0:
        chosen = choose()
        store.set(key, f"{chosen} {secrets.token_hex(16)}" if chosen else "")
    return str(store.get(key).decode()).split()


def _key_prefix() -> str:
    """Differs after torchrun restarts the ranks, because its store keeps the old keys."""
    return f"roundel/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '')}"


def _host_of(store: Any) -> str:
    distributed = importlib.import_module("torch.distributed")
    while isinstance(store, distributed.PrefixStore):
        store = store.underlying_store
    return str(store.host) if isinstance(store, distributed.TCPStore) else socket.gethostname()


def _tcp_address(host: str, port: int | str) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
