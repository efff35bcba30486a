"""The two changes to PyTorch's private state, for what its back-end interface has no place for."""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

from torch.distributed import distributed_c10d

from roundel.torch._distributed import NAME

_HASH_LENGTH = 40


def on_new_group(announce: Callable[[tuple[int, ...]], None]) -> None:
    """Has all ranks call `announce` with a new group's, as PyTorch tells only the members."""
    make_group = distributed_c10d._new_process_group_helper

    @functools.wraps(make_group)
    def announce_first(*arguments: Any, **keywords: Any) -> Any:
        given = inspect.signature(make_group).bind(*arguments, **keywords).arguments
        is_ours = NAME in (each.rpartition(":")[2] for each in given["backend"].split(","))
        # A group that only its members ask for has a hash for its name, and not a count.
        is_asked_by_all = len(given["group_name"]) < _HASH_LENGTH
        if is_ours and is_asked_by_all and (ranks := given["global_ranks_in_group"]):
            announce(tuple(sorted(ranks)))
        return make_group(*arguments, **keywords)

    vars(distributed_c10d)[make_group.__name__] = announce_first


def leave_out_flight_recorder() -> None:
    """Unless it is asked for. It doubles the cost of a small call, to find what errors here say."""
    if not any(map(os.environ.get, ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"))):
        vars(distributed_c10d).get("_FR_SELF_RECORDING_BACKENDS", set()).add(NAME)
