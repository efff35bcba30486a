"""Carries PyTorch's groups and DDP's wrappers from one epoch of an elastic job to the next."""

from __future__ import annotations

import os
import re
import weakref
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.distributed.rendezvous import _rendezvous_handlers
from torch.nn.parallel import DistributedDataParallel

from roundel import _info, _job, _recovery
from roundel._commit import StateLostError
from roundel.torch._distributed import NAME
from roundel.torch._distributed._groups import communicators

_wrappers: weakref.WeakSet[Any] = weakref.WeakSet()


def install() -> None:
    plain = _rendezvous_handlers["env"]

    def rendezvous(url: str, **options: Any) -> Iterator[tuple[Any, int, int]]:
        # A program may have a store of its own, for another back end.
        if "MASTER_ADDR" in os.environ and re.search(r"rank=\d", url):
            yield from plain(url, **options)
        else:
            _job.init_for_backend(has_all_ranks=True)
            yield _NO_STORE, _info.rank(), _info.size()

    _rendezvous_handlers["env"] = rendezvous
    torch.nn.modules.module.register_module_module_registration_hook(_note_wrapper)
    _recovery.participants.append(_Groups())


class _NoStore(torch._C._distributed_c10d.Store):
    """PyTorch's store would end with rank 0, and only other back ends need one."""

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError(
            f'torch.distributed has no store in an elastic job, so only the back end "{NAME}" works'
        )

    set = get = add = wait = check = compare_set = _refuse

    def clone(self) -> _NoStore:
        return self


_NO_STORE = _NoStore()


def _note_wrapper(parent: torch.nn.Module, _name: str, _child: object) -> None:
    if isinstance(parent, DistributedDataParallel):
        _wrappers.add(parent)


class _Groups:
    """Returns the groups to what they were at the start of the function, as a new worker has."""

    _kept: weakref.WeakSet[Any]
    _count: int

    def enter_function(self) -> None:
        world = distributed_c10d._world
        self._kept, self._count = weakref.WeakSet(world.pg_map), world.group_count

    def cause_of(self, error: Exception) -> Exception | None:
        """DDP raises a RuntimeError with the text of a future's error."""
        failures = filter(None, (each.failure for each in communicators))
        return next((each for each in failures if str(each) in str(error)), None)

    def after_leave(self) -> None:
        for each in communicators:
            each.disconnect()

    def after_join(self) -> None:
        if not communicators:
            return
        _job.init()  # Or destroying the last group would leave the job.
        world = distributed_c10d._world
        for group in reversed([each for each in world.pg_map if each not in self._kept]):
            dist.destroy_process_group(group)
        world.group_count = self._count
        place = _info.rank(), _info.size()
        if dist.is_initialized() and (dist.get_rank(), dist.get_world_size()) != place:
            self._replace_default_group()
        for wrapper in _wrappers:
            if wrapper.process_group in world.pg_map:
                _replace_reducer(wrapper)

    def connect(self) -> None:
        for each in communicators:
            if not each.is_connected:
                each.connect()

    def _replace_default_group(self) -> None:
        """PyTorch cannot change a group's rank or size."""
        if len(communicators) > 1:
            raise StateLostError(
                "the job's ranks have changed, so the groups that the program made before the "
                "elastic function are invalid. Make them inside it, or use roundelrun --respawn"
            )
        old, timeout = dist.group.WORLD, timedelta(seconds=communicators[0].timeout)
        dist.destroy_process_group()
        dist.init_process_group(NAME, timeout=timeout)
        self.enter_function()
        for wrapper in _wrappers:
            if wrapper.process_group is old:
                wrapper.process_group = dist.group.WORLD


def _replace_reducer(wrapper: Any) -> None:
    """Gives the wrapper the buckets of a new one, and drops a backward pass that has failed."""
    hooks = getattr(wrapper, "_comm_hooks", [])
    if not hooks and (hook := wrapper._get_ddp_logging_data().get("comm_hook")):
        raise StateLostError(f"this PyTorch does not let Roundel register the hook {hook} again")
    wrapper.reducer._remove_autograd_hooks()
    parameters, are_sparse = wrapper._build_params_for_reducer()
    names = wrapper._build_debug_param_to_name_mapping(parameters)
    is_static, wrapper.static_graph = wrapper.static_graph, False
    wrapper._ddp_init_helper(parameters, are_sparse, names, is_static)
    if is_static:
        wrapper._set_static_graph()
    if wrapper.mixed_precision:
        wrapper.reducer._set_mixed_precision_param_dtype(wrapper.mixed_precision.param_dtype)
    for hook, state in hooks:
        torch._C._distributed_c10d._register_comm_hook(wrapper.reducer, state, hook)
    wrapper._has_rebuilt_buckets, wrapper.require_forward_param_sync = False, True
