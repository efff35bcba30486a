"""What PyTorch before 2.14 gets for a group: a `ProcessGroup` written in Python.

Its methods hide those of the base class, and so must take their short forms and defaults too.
"""

import sys
from collections.abc import Callable
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ReduceOp, distributed_c10d

from roundel.torch._distributed import NAME
from roundel.torch._distributed._calls import Calls
from roundel.torch._distributed._communicator import Communicator
from roundel.torch._distributed._work import Work

_DEFAULTS = {"reduceOp": ReduceOp.SUM, "rootRank": 0, "rootTensor": 0, "timeout": timedelta(0)}
_FIELDS = {"op": "reduceOp", "root": "rootRank", "timeout": "timeout"}

_unclaimed: list[Work] = []
"""Before PyTorch 2.6, a work that only C++ refers to loses its Python methods."""


def _with_short_forms(method: Callable[..., Any], depths: tuple[int, ...], *extras: str) -> Any:
    """Takes options either as `opts` or as the plain arguments `extras`.

    `depths` says in how many lists the long form wraps each tensor argument.
    """

    def call(self: "ProcessGroup", *arguments: Any, opts: Any = None, **keywords: Any) -> Any:
        tensors, rest = arguments[: len(depths)], arguments[len(depths) :]
        if rest and hasattr(rest[0], "timeout"):
            opts = rest[0]
        elif opts is None:
            given = dict(zip(extras, rest)) | keywords
            fields = {_FIELDS[name]: value for name, value in given.items() if value is not None}
            opts = SimpleNamespace(**_DEFAULTS | fields)
        work = method(self, *map(_wrapped, tensors, depths), opts)
        return _kept_for_caller(work, sys._getframe().f_back)

    return call


def _wrapped(argument: Any, depth: int) -> Any:
    if depth == 2 and argument and isinstance(argument[0], Tensor):
        return [argument]
    return [argument] if depth == 1 and isinstance(argument, Tensor) else argument


def _kept_for_caller(work: Work, caller: Any) -> Work:
    """Keeps the work alive, unless the caller is a function of `torch.distributed`."""
    if caller is None or caller.f_globals is not vars(distributed_c10d):
        _unclaimed[:] = [each for each in _unclaimed if not each.is_claimed]
        _unclaimed.append(work)
    return work


class ProcessGroup(Calls, dist.ProcessGroup):  # type: ignore[misc]
    _device_types: Any = (torch.device("cpu"), torch.device("cuda"))
    supports_coalescing = supports_splitting = False
    group_name: Any = ""
    group_desc = ""

    def __init__(self, communicator: Communicator) -> None:
        super().__init__(communicator.rank, communicator.size)
        self.attach(communicator)

    allreduce = _with_short_forms(Calls.allreduce, (1,), "op", "timeout")
    allreduce_coalesced = _with_short_forms(Calls.allreduce_coalesced, (1,))
    broadcast = _with_short_forms(Calls.broadcast, (1,), "root", "timeout")
    reduce = _with_short_forms(Calls.reduce, (1,), "root", "op", "timeout")
    allgather = _with_short_forms(Calls.allgather, (2, 1), "timeout")
    allgather_coalesced = _with_short_forms(Calls.allgather_coalesced, (0, 0))
    gather = _with_short_forms(Calls.gather, (2, 1), "root", "timeout")
    scatter = _with_short_forms(Calls.scatter, (1, 2), "root", "timeout")
    reduce_scatter = _with_short_forms(Calls.reduce_scatter, (1, 2), "op", "timeout")
    alltoall = _with_short_forms(Calls.alltoall, (0, 0))
    barrier = _with_short_forms(Calls.barrier, (), "timeout")

    # PyTorch has since renamed these.
    _allgather_base = all_gather_single = _with_short_forms(Calls.all_gather_single, (0, 0))
    allgather_into_tensor_coalesced = all_gather_single_coalesced = _with_short_forms(
        Calls.all_gather_single_coalesced, (0, 0)
    )
    _reduce_scatter_base = reduce_scatter_single = _with_short_forms(
        Calls.reduce_scatter_single, (0, 0)
    )
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced = _with_short_forms(
        Calls.reduce_scatter_single_coalesced, (0, 0)
    )
    alltoall_base = all_to_all_single = _with_short_forms(
        Calls.all_to_all_single, (0, 0, 0, 0), "timeout"
    )

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        super().monitored_barrier(SimpleNamespace(timeout=timeout or timedelta(0)), wait_all_ranks)

    def is_blocking(self, opts: Any) -> bool:
        """These versions wait for the work of a blocking call themselves."""
        return False

    def _start_coalescing(self, device: torch.device) -> None:
        self.start_coalescing()

    def _end_coalescing(self, device: torch.device) -> Work:
        return self.end_coalescing()

    def _get_backend(self, device: torch.device) -> Any:
        return self

    def _get_backend_name(self) -> str:
        return NAME

    def _has_hooks(self) -> bool:
        return False

    def _set_group_name(self, name: str) -> None:
        self.group_name = name

    def _set_group_desc(self, description: str) -> None:
        self.group_desc = description


class _ClosingMap(dict[Any, Any]):
    """PyTorch's table of groups. Old versions destroy a group only by removing it from here."""

    def __delitem__(self, group: Any) -> None:
        super().__delitem__(group)
        if isinstance(group, ProcessGroup):
            group.shutdown()

    def clear(self) -> None:
        for group in reversed(list(self)):
            del self[group]


distributed_c10d._pg_map = _ClosingMap(distributed_c10d._pg_map)
