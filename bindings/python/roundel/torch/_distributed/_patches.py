"""Two patches to PyTorch's private state, for needs that its back-end interface does not cover."""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

from torch.distributed import distributed_c10d

from roundel.torch._distributed import NAME

_HASH_LENGTH = 40


def on_new_group(callback: Callable[[tuple[int, ...]], None]) -> None:
    """Calls `callback` with each new group's ranks on all ranks; PyTorch tells only the members."""
    make_group = distributed_c10d._new_process_group_helper

    @functools.wraps(make_group)
    def patched(*arguments: Any, **keywords: Any) -> Any:
        given = inspect.signature(make_group).bind(*arguments, **keywords).arguments
        is_ours = NAME in (each.rpartition(":")[2] for each in given["backend"].split(","))
        # A group that only its members create is named by a hash instead of a counter.
        is_created_by_all = len(given["group_name"]) < _HASH_LENGTH
        if is_ours and is_created_by_all and (ranks := given["global_ranks_in_group"]):
            callback(tuple(sorted(ranks)))
        return make_group(*arguments, **keywords)

    vars(distributed_c10d)[make_group.__name__] = patched


def disable_flight_recorder() -> None:
    """The recorder doubles the cost of a small call, so it runs only if the user configures it."""
    if not any(map(os.environ.get, ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"))):
        vars(distributed_c10d).get("_FR_SELF_RECORDING_BACKENDS", set()).add(NAME)
