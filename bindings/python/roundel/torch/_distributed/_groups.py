"""Maps PyTorch's groups to process sets. The first group joins the job and the last leaves it."""

import atexit
import os
import sys
from typing import Any

import torch.distributed as dist

from roundel import _info, _job, _membership, _native, _process_sets, _rendezvous
from roundel.common.exceptions import CollectiveTimeoutError, HorovodInternalError
from roundel.torch._distributed import NAME, _completion_threads, _patches, _work
from roundel.torch._distributed._backend import FRAMEWORK, Backend

_backends: list[Backend] = []
_sets_in_use: set[int] = set()
"""The process sets that have had a group. Only a set's first group uses unnamed operations."""
_is_exiting = False


def create(group: Any) -> Backend:
    """PyTorch calls this on the members of a new group."""
    ranks = tuple(group.global_ranks_in_group or range(group.group_size))
    if ranks != tuple(sorted(ranks)):
        raise NotImplementedError(f"{NAME} does not support sort_ranks=False, as in {list(ranks)}")
    if _backends and not group.global_ranks_in_group:
        raise NotImplementedError(f"{NAME} does not support a second world in one process")
    if not _backends:
        if dist.is_initialized() and len(ranks) < dist.get_world_size():
            raise NotImplementedError(
                f"the first group with the back end {NAME} must have all ranks, not {list(ranks)}"
            )
        _join_job(group.store, group.group_rank, group.group_size)
    if _process_sets.find_id(ranks) is None:
        raise NotImplementedError(
            f"{NAME} does not support use_local_synchronization=True for ranks that have had no "
            "group yet; have all ranks call new_group without it"
        )
    set_id = _process_sets.pin(ranks)
    # Groups with the same ranks are independent, so all but one must pair their calls by name.
    label = f"group {group.group_id}" if set_id in _sets_in_use else ""
    _sets_in_use.add(set_id)
    _backends.append(Backend(ranks, group.group_rank, set_id, label, group.timeout, _close))
    return _backends[-1]


def _join_job(store: Any, rank: int, size: int) -> None:
    if _membership.is_elastic():
        raise NotImplementedError("torch.distributed cannot be used in an elastic roundelrun job")
    if not _native.is_initialized():
        with _rendezvous.configured_from(store, rank, size):
            _job.init_for_backend()
    elif (_info.rank(), _info.size()) == (rank, size):
        _job.init_for_backend()
    else:
        raise ValueError(
            f"this process is rank {rank} of {size} to torch.distributed, but rank "
            f"{_info.rank()} of {_info.size()} in the job that Roundel's init() has joined"
        )


def _close(backend: Backend) -> None:
    if backend not in _backends:
        return
    _backends.remove(backend)
    if _backends:
        return
    _sets_in_use.clear()
    _job.shutdown_for_backend(lambda: _wait_for_others(backend.timeout))


def _wait_for_others(timeout: float) -> bool:
    """Runs a barrier, and returns whether rank 0 should also wait for the others to leave."""
    if sys.exception() or hasattr(sys, "last_value"):
        return False  # This rank has failed, and the others should find out at once.
    if _is_exiting:
        return False  # The exit status is unknown here, and waiting would hide a failure.
    try:
        _native.run(FRAMEWORK, _native.BARRIER, "destroy_process_group", 0, (), None, None, timeout)
    except HorovodInternalError as error:
        return not isinstance(error, CollectiveTimeoutError)
    return True


@atexit.register
def _close_all() -> None:
    global _is_exiting
    _is_exiting = True
    while _backends:
        _backends[-1].shutdown()


def _add_set(ranks: tuple[int, ...]) -> None:
    """Runs on all ranks, because adding a process set is collective over the whole job."""
    if _backends:
        _process_sets.pin(ranks)


_patches.on_new_group(_add_set)
_patches.disable_flight_recorder()
_job.shutdown_callbacks += [_completion_threads.join_all, _work.clear_pending]
os.register_at_fork(after_in_child=_backends.clear)
