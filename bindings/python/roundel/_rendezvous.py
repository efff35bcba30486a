"""Agrees on the job's rendezvous address and token through PyTorch's key-value store.

Rank 0 chooses both and publishes them in the store. Every rank then passes them to the runtime in
the environment variables that roundelrun would have set. PyTorch is imported only when needed.
"""

from __future__ import annotations

import contextlib
import datetime
import importlib
import os
import secrets
import socket
import time
from collections.abc import Callable, Iterator
from typing import Any

from roundel import _native
from roundel._compat import zip_strict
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
        store, rank, size = next(distributed.rendezvous("env://", timeout=timeout))
        _open_stores.append(store)
        # Older versions of PyTorch prefix the keys with this host's count of restarts.
        store = without_prefixes(store)
        key = f"{_agree_on_prefix(store, rank, size)}/port"
        # Only the port is shared, because each host may know rank 0's host by a different name.
        port, token = _broadcast(store, key, rank, lambda: str(_native.reserve_port()))
    except PeerError:
        raise
    except (RuntimeError, TimeoutError) as error:  # The second is PyTorch 2.1's.
        server = f"{host}:{os.environ['MASTER_PORT']}"
        message = (
            f"init: rank 0 did not call init, or its store at {server} is out of reach: {error}"
        )
        raise PeerError(message, ranks=[0]) from None
    os.environ["ROUNDEL_RENDEZVOUS"] = tcp_address(host, port)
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

    prefix = _agree_on_prefix(store, rank, size)
    store.set(f"{prefix}/{rank}", f"{is_configured:d} {_native.machine_id()}")

    def choose_address() -> str | None:
        answers = [store.get(f"{prefix}/{each}").split(maxsplit=1) for each in range(size)]
        configured, machines = map(set, zip_strict(*answers))
        if b"0" not in configured:
            return None
        if len(machines) == 1:
            return f"@roundel-{secrets.token_hex(16)}"
        return tcp_address(_host_of(store), _native.reserve_port())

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


def _agree_on_prefix(store: Any, rank: int, size: int) -> str:
    """Returns a prefix for keys that no earlier rendezvous has used. All ranks must call it.

    The store keeps its keys when a group is destroyed, and when torchrun restarts the ranks. The
    ranks share no count of those events, since each host counts only its own failures. So each rank
    draws a ticket, which no earlier rank 0 can have answered, and rank 0 answers with the prefix.
    """
    if rank == 0:
        prefix = f"roundel/{secrets.token_hex(16)}"
        store.set(f"{prefix}/missing", " ".join(map(str, _answer_tickets(store, prefix, size))))
    else:
        prefix = store.get(f"roundel/ticket/{store.add('roundel/tickets', 1)}").decode()
        store.add(f"{prefix}/arrived/{rank}", 1)
        # Rank 0 should time out first, because it can name the missing ranks.
        store.wait([f"{prefix}/missing"], store.timeout + datetime.timedelta(seconds=2))
    if missing := [int(each) for each in store.get(f"{prefix}/missing").split()]:
        who = f"{'rank' if len(missing) == 1 else 'ranks'} {', '.join(map(str, missing))}"
        seconds = store.timeout.total_seconds()
        message = f"init: {who} did not call init, or reach PyTorch's store, within {seconds:g} s"
        raise PeerError(message, ranks=missing)
    return prefix


def _answer_tickets(store: Any, prefix: str, size: int) -> list[int]:
    """Returns the ranks that have not arrived when the store's timeout ends.

    Ranks that have died may have drawn tickets too, so only the arrivals tell when to stop.
    """

    def has_arrived(rank: int) -> bool:
        return bool(store.add(f"{prefix}/arrived/{rank}", 0))

    deadline = time.monotonic() + store.timeout.total_seconds()
    answered = store.add("roundel/answered", 0)
    for rank in range(1, size):
        while not has_arrived(rank):
            if time.monotonic() > deadline:
                return [each for each in range(rank, size) if not has_arrived(each)]
            for ticket in range(answered + 1, store.add("roundel/tickets", 0) + 1):
                store.set(f"roundel/ticket/{ticket}", prefix)
                answered = store.add("roundel/answered", 1)
            time.sleep(0.005)
    return []


def without_prefixes(store: Any) -> Any:
    while isinstance(store, importlib.import_module("torch.distributed").PrefixStore):
        store = store.underlying_store
    return store


def _host_of(store: Any) -> str:
    distributed = importlib.import_module("torch.distributed")
    store = without_prefixes(store)
    return str(store.host) if isinstance(store, distributed.TCPStore) else socket.gethostname()


def tcp_address(host: str, port: int | str) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
