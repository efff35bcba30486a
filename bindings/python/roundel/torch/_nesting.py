"""Optimizers that wrap others, as SAM and Lookahead do, and the containers that they share."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


def parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def optimizers_in(value: object) -> list[Any]:
    """Returns `value` and all optimizers that it wraps, outermost first. Empty for other values."""
    found = [value] if _is_optimizer(value) else []
    for optimizer in found:  # The list grows meanwhile.
        for attribute in vars(optimizer).values():
            items = attribute.values() if type(attribute) is dict else attribute
            for each in items if type(attribute) in (dict, list, tuple) else (attribute,):
                if _is_optimizer(each) and not any(each is known for known in found):
                    found.append(each)
    return found


def delegates_of(value: object) -> list[Any]:
    """Returns the wrapped optimizers that have all of `value`'s parameters.

    One with fewer may be a shard, which differs between the ranks by design.
    """
    if not (inner := optimizers_in(value)[1:]):
        return []
    params = set(parameters_of(value))
    return [each for each in inner if set(parameters_of(each)) == params]


@contextlib.contextmanager
def preserve_containers(value: object) -> Iterator[None]:
    """Makes a load update `param_groups` and `state` in place, in every optimizer in `value`.

    A load replaces both, which would detach an optimizer from any other that shares them.
    """
    optimizers = optimizers_in(value)
    before = [
        (each, name, vars(each)[name])
        for each in optimizers
        for name in ("param_groups", "state")
        if name in vars(each)
    ]
    yield
    # Look all up first: a wrapper may have linked itself to the containers that are refilled here.
    changes = [(kept, getattr(each, name)) for each, name, kept in before]
    kept_for: dict[int, Any] = {}
    for kept, loaded in changes:
        if loaded is not kept:
            _refill(kept, loaded)
            kept_for.setdefault(id(loaded), kept)
    for attributes in (each.__dict__ for each in optimizers):
        attributes.update({k: kept_for[id(v)] for k, v in attributes.items() if id(v) in kept_for})


def _refill(kept: Any, loaded: Any) -> None:
    if isinstance(kept, list):
        for group, loaded_group in zip(kept, loaded):
            group.update(loaded_group)
        kept[len(loaded) :] = []
        kept += loaded[len(kept) :]
    else:
        entries = dict(loaded)
        kept.clear()
        kept.update(entries)


def _is_optimizer(value: object) -> bool:
    # Many wrappers do not derive from Optimizer.
    return isinstance(value, torch.optim.Optimizer) or (
        hasattr(type(value), "step") and hasattr(value, "param_groups")
    )
