"""PyTorch's groups as process sets of one job, from the first group's start to the last's end."""

import atexit
import contextlib
import functools
import os
import sys
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

from roundel import _codes, _job, _native, _process_sets
from roundel.common.exceptions import HorovodInternalError
from roundel.torch._distributed import NAME, _meeting, _work
from roundel.torch._distributed._backend import FRAMEWORK, Backend

_open: list[Backend] = []
_sets_in_use: set[int] = set()
"""Those that have had a group, whose calls are the set's unnamed operations."""


def create(group: Any) -> Backend:
    """PyTorch calls this on the members of a new group."""
    ranks = tuple(group.global_ranks_in_group or range(group.group_size))
    if ranks != tuple(sorted(ranks)):
        raise NotImplementedError(f"{NAME} does not support sort_ranks=False, as in {list(ranks)}")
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
    _job.shutdown_for_backend(before_leaving=lambda: _wait_for_the_others(backend.timeout))
    if not _native.is_initialized():
        _work.end_all()


def _wait_for_the_others(timeout: float) -> None:
    """They may still be busy with each other, for which they need rank 0 to stay."""
    if sys.exception() or hasattr(sys, "last_value"):
        return  # They are to hear of a failure at once.
    with contextlib.suppress(HorovodInternalError):
        _native.run(FRAMEWORK, _codes.BARRIER, "destroy_process_group", 0, (), None, None, timeout)


@atexit.register
def _close_all() -> None:
    while _open:
        _open[-1].shutdown()


def _add_sets_on_all_ranks() -> None:
    """Every rank must add a process set, but PyTorch tells a back end nothing on the non-members.

    So this wraps the one function that they all pass through.
    """
    make_group = distributed_c10d._new_process_group_helper

    @functools.wraps(make_group)
    def add_set_first(
        size: int, rank: Any, ranks: Sequence[int], backend: str, store: Any, name: Any, **rest: Any
    ) -> Any:
        is_ours = NAME in (each.rpartition(":")[2] for each in backend.split(","))
        # A group that only its members ask for has a hash for its name, and not a count.
        if _open and ranks and is_ours and len(name) < 40:
            _process_sets.pin(tuple(sorted(ranks)))
        return make_group(size, rank, list(ranks), backend, store, name, **rest)

    vars(distributed_c10d)[make_group.__name__] = add_set_first


_add_sets_on_all_ranks()
os.register_at_fork(after_in_child=_open.clear)
