"""Lets the ranks of several hosts find each other under torchrun.

torchrun names rank 0's host, but its own store holds the one port that it names. So rank 0 reserves
another, and leaves that and a random token in the store.
"""

import datetime
import importlib
import os
import secrets
import socket

from roundel.common.exceptions import PeerError

_kept: list[object] = []
"""The reservation, and the store, which rank 0 may be serving."""


def arrange_meeting() -> None:
    """Sets ROUNDEL_RENDEZVOUS and ROUNDEL_JOB_TOKEN if the job needs them and has none."""
    get = os.environ.get
    is_on_one_host = get("WORLD_SIZE", "1") in ("1", get("LOCAL_WORLD_SIZE"))
    has_store = get("RANK") and get("MASTER_ADDR") and get("MASTER_PORT")
    # Scripts copy these variables from srun or mpirun, whose own then take precedence.
    has_other = get("SLURM_STEP_NUM_TASKS", "1") != "1" or get("PMIX_NAMESPACE") or get("PMI_FD")
    if is_on_one_host or not has_store or get("ROUNDEL_RENDEZVOUS"):
        return
    if has_other and not get("TORCHELASTIC_RUN_ID"):
        return

    host = os.environ["MASTER_ADDR"]
    try:
        port, token = _exchange()
    except RuntimeError as error:
        place = f"{host}:{os.environ['MASTER_PORT']}"
        message = (
            f"init: rank 0 did not call init, or its store at {place} is out of reach: {error}"
        )
        raise PeerError(message, ranks=[0]) from None
    os.environ["ROUNDEL_RENDEZVOUS"] = address(host, port)
    os.environ.setdefault("ROUNDEL_JOB_TOKEN", token)


def address(host: str, port: object) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _exchange() -> list[str]:
    given = os.environ.get("ROUNDEL_START_TIMEOUT") or os.environ.get("HOROVOD_START_TIMEOUT")
    timeout = datetime.timedelta(seconds=min(float(given or 30) or 1e8, 1e8))
    distributed = importlib.import_module("torch.distributed")
    store, rank, _ = next(distributed.rendezvous("env://", timeout=timeout))
    _kept.append(store)
    key = f"roundel/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '')}"
    if rank == 0:
        store.set(key, f"{reserve_port()} {secrets.token_hex(16)}")
    return str(store.get(key).decode()).split()


def reserve_port() -> int:
    """Like `net::reserve`: only this user can listen at it, and until then it refuses calls."""
    reservation = socket.socket(socket.AF_INET6 if socket.has_dualstack_ipv6() else socket.AF_INET)
    reservation.bind(("", 0))
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    _kept.append(reservation)
    return int(reservation.getsockname()[1])
