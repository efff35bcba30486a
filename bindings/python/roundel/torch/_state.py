"""Broadcasts the state of models and optimizers."""

from __future__ import annotations

import copy
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from roundel import _info
from roundel._compat import zip_strict
from roundel._objects import allgather_object, broadcast_object
from roundel._process_sets import ProcessSet, global_process_set
from roundel._replicas import named_tensors
from roundel._waiting import synchronize_all
from roundel.common.exceptions import MismatchError
from roundel.torch._adapter import is_supported
from roundel.torch._autograd import collectives
from roundel.torch._nesting import delegates_of, preserve_containers


def broadcast_parameters(
    params: Mapping[str, torch.Tensor] | list[Any],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
    timeout: float | None = None,
) -> None:
    """Overwrites each tensor in `params` with the root's.

    `params` is a dict such as `model.state_dict()`, or a list of tensors or (name, tensor) pairs.
    """
    named = _name_tensors(params)
    _check_same_names(named.keys(), process_set, timeout)
    _broadcast_all(named, root_rank, process_set, timeout)


def broadcast_optimizer_state(
    optimizer: torch.optim.Optimizer,
    root_rank: int,
    model: torch.nn.Module | None = None,
    process_set: ProcessSet = global_process_set,
    timeout: float | None = None,
) -> None:
    """Loads the root's state and group settings into `optimizer`. `model` is ignored."""
    _check_same_shapes(optimizer, process_set, timeout)
    broadcast_state(optimizer, root_rank, "optimizer", process_set, timeout)


def broadcast_state(
    target: Any, root_rank: int, name: str, members: ProcessSet, timeout: float | None
) -> None:
    is_root = _info.rank() == root_rank
    own = replica_state(target) if is_root else None
    state = broadcast_tree(own, root_rank, name, members, timeout)
    if not is_root:
        load_replica_state(target, state)


def broadcast_tree(
    tree: Any, root_rank: int, name: str, members: ProcessSet, timeout: float | None
) -> Any:
    """Like `broadcast_object`, but sends tensors, which are most of the bytes, without pickling.

    Tensors arrive on the CPU, because only the object that loads them knows this rank's GPU.
    """
    tensors: list[torch.Tensor] = []
    # By id. A wrapper's state and that of the optimizer in it often hold the same tensors.
    placeholders: dict[int, _Placeholder] = {}

    def extract(leaf: Any) -> Any:
        if type(leaf) is not torch.Tensor:
            return leaf
        if not is_supported(leaf):
            # For example, sparse momentum. Pickled on a GPU, it would refer to the root's device.
            return leaf.cpu() if leaf.is_cuda else leaf
        if id(leaf) not in placeholders:
            placeholders[id(leaf)] = _Placeholder(len(tensors), tuple(leaf.shape), leaf.dtype)
            tensors.append(leaf.cpu())
        return placeholders[id(leaf)]

    def allocate(leaf: Any) -> Any:
        if not isinstance(leaf, _Placeholder):
            return leaf
        if leaf.index == len(tensors):
            tensors.append(torch.empty(leaf.shape, dtype=leaf.dtype, device="cpu"))
        return tensors[leaf.index]

    is_root = _info.rank() == root_rank
    skeleton = map_leaves(extract, tree) if is_root else None
    skeleton = broadcast_object(skeleton, root_rank, name, members, timeout)
    tree = tree if is_root else map_leaves(allocate, skeleton)
    _broadcast_all(
        {f"{name}.{i}": each for i, each in enumerate(tensors)}, root_rank, members, timeout
    )
    return tree


def has_state(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def load_state(target: Any, state: Any) -> None:
    with preserve_containers(target):
        target.load_state_dict(state)


def replica_state(target: Any) -> list[Any]:
    """Returns the `state_dict` of `target`, and of the optimizers that take its steps.

    A wrapper such as SAM leaves the momentum of the optimizer in it out of its own `state_dict`.
    """
    return [each.state_dict() for each in (target, *delegates_of(target))]


def load_replica_state(target: Any, states: list[Any]) -> None:
    for each, state in zip_strict((target, *delegates_of(target)), states):
        load_state(each, state)


@dataclass(frozen=True)
class _Placeholder:
    index: int
    shape: tuple[int, ...]
    dtype: torch.dtype


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if type(tree) in (dict, OrderedDict):
        mapped = copy.copy(tree)  # Keeps the attributes of a module's state_dict.
        mapped.update((key, map_leaves(function, value)) for key, value in tree.items())
        return mapped
    if type(tree) in (list, tuple):
        return type(tree)(map_leaves(function, value) for value in tree)
    return function(tree)


def _name_tensors(params: object) -> dict[str, torch.Tensor]:
    if not isinstance(params, (Mapping, list)):
        raise ValueError(f"params must be a dict or a list, not {type(params).__name__}")
    named = {}
    for name, tensor in named_tensors(params):
        if not isinstance(tensor, torch.Tensor):
            raise ValueError(f"params[{name!r}] must be a tensor, not {type(tensor).__name__}")
        if name in named:
            raise ValueError(f"params has the name {name!r} twice")
        named[name] = tensor
    return named


def _check_same_names(names: Iterable[str], members: ProcessSet, timeout: float | None) -> None:
    """Reports a tensor that some rank lacks, which would otherwise show only as a stall."""
    own = _info.rank(), list(names)
    by_rank = dict(allgather_object(own, "broadcast_parameters", members, timeout))
    for name, count in Counter(name for names in by_rank.values() for name in names).items():
        if count != len(by_rank):
            missing = [rank for rank, names in by_rank.items() if name not in names]
            message = f'broadcast "{name}": the parameters differ: ranks {missing} do not have it'
            raise MismatchError(message, name=name, ranks=missing)


def _check_same_shapes(
    optimizer: torch.optim.Optimizer, members: ProcessSet, timeout: float | None
) -> None:
    own = [[list(param.shape) for param in group["params"]] for group in optimizer.param_groups]
    by_rank = allgather_object((_info.rank(), own), "optimizer's shapes", members, timeout)
    first, expected = by_rank[0]
    for rank, shapes in by_rank:
        if shapes != expected:
            raise MismatchError(
                f"broadcast_optimizer_state: the parameters differ: rank {first} has groups of "
                f"shapes {expected}, rank {rank} has {shapes}",
                ranks=[rank],
            )


def _broadcast_all(
    named: Mapping[str, torch.Tensor], root_rank: int, members: ProcessSet, timeout: float | None
) -> None:
    handles = []
    try:
        for name, tensor in named.items():
            handles.append(collectives.broadcast_async_(tensor, root_rank, name, members))
    finally:
        synchronize_all(handles, timeout)
