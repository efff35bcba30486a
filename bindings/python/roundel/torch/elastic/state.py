"""`TorchState`, and the choice of a handler for each of its values."""

from __future__ import annotations

import functools
import operator
import os
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch._compile import _disable_dynamo as no_dynamo
from typing_extensions import TypeAlias

from roundel import _membership, _recovery
from roundel._commit import Commit
from roundel.common.elastic import ObjectState
from roundel.torch._nesting import optimizers_in
from roundel.torch._state import has_state
from roundel.torch.elastic import _tensors
from roundel.torch.elastic._folder import Folder
from roundel.torch.elastic._handlers import (
    GeneratorHandler,
    ModelHandler,
    OptimizerHandler,
    SamplerHandler,
    StateDictHandler,
    StateHandler,
    ZeroHandler,
)
from roundel.torch.elastic._shards import Shards
from roundel.torch.elastic.sampler import ElasticSampler

__all__ = ["StateHandler", "TorchState", "get_handler_registry", "set_handler_registry"]

_Entry: TypeAlias = tuple[type, type[StateHandler]]
_registry: list[_Entry] = [
    (torch.nn.Module, ModelHandler),
    (torch.optim.Optimizer, OptimizerHandler),
    (ElasticSampler, SamplerHandler),
]


def get_handler_registry() -> list[_Entry]:
    """Returns the (type, handler class) pairs. A value gets the first handler that matches."""
    return _registry


def set_handler_registry(registry: Iterable[_Entry]) -> None:
    """Replaces the (type, handler class) pairs, for states that are created later."""
    _registry[:] = registry


def _handler_for(value: object) -> StateHandler | None:
    for kind, handler in _registry:
        if isinstance(value, kind):
            is_zero = _tensors.is_instance(value, "optim", "ZeroRedundancyOptimizer")
            return ZeroHandler(value) if is_zero and handler is OptimizerHandler else handler(value)
    if isinstance(value, torch.Generator):
        return GeneratorHandler(value)
    if not has_state(value):
        return None
    return OptimizerHandler(value) if optimizers_in(value) else StateDictHandler(value)


class TorchState(ObjectState):
    """An `ObjectState` that restores every value with a `state_dict` in place.

    That covers models, optimizers, samplers, schedulers and scalers. A `torch.Generator` is
    restored in place too.
    """

    def __init__(
        self,
        model: torch.nn.Module | None = None,
        optimizer: torch.optim.Optimizer | None = None,
        **kwargs: Any,
    ) -> None:
        values = {"model": model, "optimizer": optimizer, **kwargs}
        found = {name: _handler_for(value) for name, value in values.items()}
        self._handlers = {name: handler for name, handler in found.items() if handler is not None}
        super().__init__(**{name: values[name] for name in values if name not in self._handlers})
        vars(self).update(values)
        if _membership.is_elastic() and isinstance(optimizer, torch.optim.Optimizer):
            self._elastic_steps = 0
            optimizer.register_step_post_hook(functools.partial(_count_step, weakref.ref(self)))

    def write_commits_to(self, folder: str | os.PathLike[str], every: int) -> None:
        """Writes every n-th commit to the disk in the background, and resumes from the latest one.

        Call it on all ranks, before the elastic function. If the folder has a commit, that function
        starts from there. The files are pickles, so use only a folder that you trust.

        Args:
            folder: All ranks must see the same files there. It keeps the latest two commits.
            every: How many commits there are from one write to the next.
        """
        if operator.index(every) < 1:
            raise ValueError(f"every must be 1 or more, not {every}")
        if self in _recovery.training:
            raise RuntimeError("call write_commits_to before the elastic function, not inside it")
        self._check_exportable()
        handlers = self._own_handlers().values()
        has_dtensors = any(each.is_sharded() and type(each) is not ZeroHandler for each in handlers)
        shards = Shards() if has_dtensors else None
        self._elastic_folder = Folder(Path(folder), every, shards, self._is_sharded())

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_handlers", ()):
            self._handlers[name].set_value(value)
        super().__setattr__(name, value)

    def save(self) -> None:
        for handler in self._handlers.values():
            handler.save()
        super().save()

    def restore(self) -> None:
        for handler in self._handlers.values():
            handler.restore()
        super().restore()

    def sync(self) -> None:
        for handler in self._handlers.values():
            handler.sync()
        super().sync()

    def reset(self) -> None:
        for handler in self._handlers.values():
            handler.reset()

    def _export_commit(self) -> Commit:
        commit = super()._export_commit()
        for name, handler in self._own_handlers().items():
            commit.replicated[name], commit.own[name] = handler.split()
        commit.generators.update(_tensors.get_generators())
        return commit

    def _import_commit(self, commit: Commit) -> None:
        if differing := sorted(commit.replicated.keys() ^ self._handlers.keys()):
            raise ValueError(f"only one of the state and its commit has the value {differing[0]}")
        for name, handler in self._own_handlers().items():
            handler.merge(commit.replicated[name], commit.own[name])
        super()._import_commit(commit)
        _tensors.set_generators(commit.generators)

    def _check_exportable(self) -> None:
        super()._check_exportable()
        if others := sorted(self._handlers.keys() - self._own_handlers().keys()):
            raise TypeError(
                f"a commit must be copied to another process, but Roundel cannot see what the "
                f"handler of {others[0]} keeps. Give that value a state_dict and a load_state_dict"
            )

    def _is_sharded(self) -> bool:
        return any(each.is_sharded() for each in self._own_handlers().values())

    def _reduce_tensor(self, value: object) -> Any:
        return _tensors.reduce(value)

    def _wait_for_gpu(self) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    def _own_handlers(self) -> dict[str, StateDictHandler]:
        return {name: h for name, h in self._handlers.items() if isinstance(h, StateDictHandler)}


@no_dynamo
def _count_step(state: weakref.ref[TorchState], *_: object) -> None:
    if alive := state():
        alive._elastic_steps = (alive._elastic_steps or 0) + 1
