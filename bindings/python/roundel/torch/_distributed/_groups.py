"""Creates and closes the communicators. The first one joins the job and the last leaves it."""

from __future__ import annotations

import atexit
import os
import sys
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from roundel import _info, _job, _membership, _native, _rendezvous
from roundel.common.exceptions import CollectiveTimeoutError, HorovodInternalError
from roundel.torch._distributed import NAME, _completion_threads
from roundel.torch._distributed._communicator import FRAMEWORK, Communicator

communicators: list[Communicator] = []
_job_ranks: dict[int, int] = {}
"""The runtime's number for each of PyTorch's ranks that is in the job."""
_is_exiting = False


def create(group: Any) -> Communicator:
    """PyTorch calls this on the members of a new group."""
    is_default = not group.global_ranks_in_group
    ranks = tuple(group.global_ranks_in_group or range(group.group_size))
    if not communicators:
        world_size = len(ranks) if is_default else dist.get_world_size()
        _join_job(group.store, ranks[group.group_rank], ranks, world_size)
    elif is_default:
        raise NotImplementedError(f"{NAME} does not support a second world in one process")
    if outside := [rank for rank in ranks if rank not in _job_ranks]:
        raise ValueError(
            f"ranks {outside} were not in this process's first group with the back end {NAME}; "
            "first create such a group of all ranks"
        )
    members = tuple(map(_job_ranks.__getitem__, ranks))
    return add(members, group.group_rank, None if is_default else group.group_id, group.timeout)


def add(members: tuple[int, ...], rank: int, name: str | None, timeout: timedelta) -> Communicator:
    """`name` is PyTorch's, and None for the default group."""
    label = name and f"group {name[:12]}"  # A name may be a long hash.
    communicators.append(Communicator(members, rank, name or "default", label, timeout))
    return communicators[-1]


def close(communicator: Communicator) -> None:
    if communicator not in communicators:
        return
    # A rank that has failed, or may have, waits for nobody. The others should find out at once.
    is_failing = _is_exiting or sys.exc_info()[1] is not None or hasattr(sys, "last_value")
    try:
        if not is_failing:
            communicator.finish_earlier()
            communicator.pending.complete_sends()
        if communicator.is_connected and _native.is_initialized() and not _is_exiting:
            _native.group_destroy(communicator.id)
    finally:
        communicator.is_connected, communicator.is_closed = False, True
        communicators.remove(communicator)
        if not communicators:
            _job.shutdown_for_backend(
                lambda: not is_failing and _wait_for_others(communicator.timeout)
            )


def _join_job(store: Any, rank: int, ranks: tuple[int, ...], world_size: int) -> None:
    if _membership.is_elastic():  # The launcher holds the rendezvous.
        _refuse_own_store(store)
        _job.init_for_backend(has_all_ranks=True)
    members = list(range(world_size))
    if not _native.is_initialized():
        # If the default group has another back end, only these ranks come here.
        members = sorted(ranks)
        with _rendezvous.configured_from(store, members.index(rank), len(members)):
            _job.init_for_backend(has_all_ranks=len(members) == world_size)
    elif (_info.rank(), _info.size()) == (rank, world_size):
        _job.init_for_backend(has_all_ranks=True)
    else:
        raise ValueError(
            f"this process is rank {rank} of {world_size} to torch.distributed, but rank "
            f"{_info.rank()} of {_info.size()} in the job that Roundel's init() has joined"
        )
    _job_ranks.clear()
    _job_ranks.update({member: index for index, member in enumerate(members)})


def _refuse_own_store(store: Any) -> None:
    """A new worker would wait for the others to connect to it."""
    if type(_rendezvous.without_prefixes(store)).__name__ in ("TCPStore", "FileStore"):
        raise ValueError(
            f'in an elastic job, call init_process_group("{NAME}") with no init_method, store or '
            "rank, and do not set RANK"
        )


def _wait_for_others(timeout: float) -> bool:
    """Runs a barrier, and returns whether rank 0 should also wait for the others to leave."""
    try:
        _native.run(FRAMEWORK, _native.BARRIER, "destroy_process_group", 0, (), None, None, timeout)
    except HorovodInternalError as error:
        return not isinstance(error, CollectiveTimeoutError)
    return True


@atexit.register
def _close_all() -> None:
    global _is_exiting
    _is_exiting = True
    while communicators:
        close(communicators[-1])


_job.shutdown_callbacks.append(_completion_threads.join_all)
os.register_at_fork(after_in_child=communicators.clear)
