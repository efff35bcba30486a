"""PyTorch's groups as process sets of one job, from the first group's start to the last's end."""

import atexit
import os
import sys
from typing import Any

import torch.distributed as dist

from roundel import _codes, _job, _native, _process_sets
from roundel.common.exceptions import CollectiveTimeoutError, HorovodInternalError
from roundel.torch._distributed import NAME, _meeting, _patches, _watchers, _work
from roundel.torch._distributed._backend import FRAMEWORK, Backend

_open: list[Backend] = []
_sets_in_use: set[int] = set()
"""Those that have had a group, whose calls are the set's unnamed operations."""
_is_exiting = False


def create(group: Any) -> Backend:
    """PyTorch calls this on the members of a new group."""
    ranks = tuple(group.global_ranks_in_group or range(group.group_size))
    if ranks != tuple(sorted(ranks)):
        raise NotImplementedError(f"{NAME} does not support sort_ranks=False, as in {list(ranks)}")
    if _open and not group.global_ranks_in_group:
        raise NotImplementedError(f"{NAME} does not support a second world in one process")
    if not _open:
        if dist.is_initialized() and len(ranks) < dist.get_world_size():
            raise NotImplementedError(
                f"the first group with the back end {NAME} must have all ranks, not {list(ranks)}"
            )
        _meeting.join_job(group.store, group.group_rank, group.group_size)
    if _process_sets.find_id(ranks) is None:
        raise NotImplementedError(
            f"{NAME} does not support use_local_synchronization=True for ranks that have had no "
            "group yet; have all ranks call new_group without it"
        )
    set_id = _process_sets.pin(ranks)
    # Groups with the same ranks are independent, so all but one must pair their calls by name.
    label = f"group {group.group_id}" if set_id in _sets_in_use else ""
    _sets_in_use.add(set_id)
    _open.append(Backend(ranks, group.group_rank, set_id, label, group.timeout, _close))
    return _open[-1]


def _close(backend: Backend) -> None:
    if backend not in _open:
        return
    _open.remove(backend)
    if _open:
        return
    _sets_in_use.clear()
    _job.shutdown_for_backend(lambda: _may_others_go_on(backend.timeout))


def _may_others_go_on(timeout: float) -> bool:
    """They may still be busy with each other, for which they need rank 0's process to stay."""
    if sys.exception() or hasattr(sys, "last_value"):
        return False  # They are to hear of a failure at once.
    if _is_exiting:
        return True  # A `sys.exit(1)` cannot be seen here, and a barrier would hide it from them.
    try:
        _native.run(FRAMEWORK, _codes.BARRIER, "destroy_process_group", 0, (), None, None, timeout)
    except HorovodInternalError as error:
        return not isinstance(error, CollectiveTimeoutError)
    return True


@atexit.register
def _close_all() -> None:
    global _is_exiting
    _is_exiting = True
    while _open:
        _open[-1].shutdown()


def _add_set(ranks: tuple[int, ...]) -> None:
    """Members or not, all ranks must add a set."""
    if _open:
        _process_sets.pin(ranks)


_patches.on_new_group(_add_set)
_patches.leave_out_flight_recorder()
_job.after_leaving += [_watchers.join_all, _work.forget_all]
os.register_at_fork(after_in_child=_open.clear)
