"""Steps that bypass a `DistributedOptimizer`: those of the plain optimizer, or of a copy.

PyTorch's global step hooks see them. Hooks on the optimizer itself would not survive a pickle.
"""

import contextlib
import operator
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

from torch._compile import _disable_dynamo as no_dynamo
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from roundel import _info, _native
from roundel.torch._nesting import delegates_of, optimizers_in

_MARK = "_was_distributed"
"""An attribute of the optimizers whose steps are meant to use all ranks' gradients."""

_wrappers = weakref.WeakKeyDictionary[Any, list[weakref.ref[Any]]]()  # By plain optimizer.
_stepping = weakref.WeakKeyDictionary[Any, int]()
"""By `DistributedOptimizer`, the id of the outermost optimizer that is taking its step."""


def redirect_steps(plain: Any, distributed: Any) -> None:
    """Makes the steps of `plain`, and of the optimizers in it, count as those of `distributed`."""
    for each in optimizers_in(plain):
        vars(each).pop(_MARK, None)
    for each in (plain, *delegates_of(plain)):
        vars(each)[_MARK] = True
        _wrappers.setdefault(each, []).append(weakref.ref(distributed))


@contextlib.contextmanager
def stepping(distributed: Any) -> Iterator[None]:
    """Within this block, the optimizers in `distributed` step without further reductions."""
    _stepping[distributed] = id(distributed)
    try:
        yield
    finally:
        _stepping.pop(distributed, None)


def reduce_to_plain(plain: Any) -> tuple[Any, ...]:
    """A result for `__reduce__` that gives a marked copy of `plain`, and does not need Roundel."""
    return operator.getitem, ((plain, *map(_Marking, (plain, *delegates_of(plain)))), 0)


class _Marking:
    """Marks a copy when it is loaded. `Optimizer.__getstate__` would leave the attribute out."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer

    def __reduce__(self) -> tuple[Any, ...]:
        return setattr, (self._optimizer, _MARK, True)


def wrapper_of(optimizer: Any) -> Any:
    alive = (reference() for reference in reversed(_wrappers.get(optimizer, ())))
    return next((each for each in alive if each is not None), None)


@no_dynamo
def _begin_step(optimizer: Any, args: Any, kwargs: Any) -> Any:
    if optimizer in _stepping:
        return None
    if (distributed := wrapper_of(optimizer)) is None:
        _warn_of_local_step(optimizer, "is a copy of a DistributedOptimizer, or has outlived one")
    # After an exception the entry is still there, so the same optimizer starts a new step.
    elif _stepping.get(distributed, id(optimizer)) == id(optimizer):
        if distributed._combines_updates:
            _warn_of_local_step(optimizer, "bypasses the DistributedOptimizer that applies Adasum")
            return None
        _stepping[distributed] = id(optimizer)
        rest, kwargs = distributed._begin_distributed_step(args[1:], kwargs)
        return (optimizer, *rest), kwargs
    return None


@no_dynamo
def _end_step(optimizer: Any) -> None:
    distributed = wrapper_of(optimizer)
    if distributed is not None and _stepping.get(distributed) == id(optimizer):
        del _stepping[distributed]
        distributed._end_distributed_step()


def _warn_of_local_step(optimizer: Any, reason: str) -> None:
    if _native.is_initialized() and _info.size() > 1:
        del vars(optimizer)[_MARK]  # Once is enough.
        warnings.warn(
            f"this {type(optimizer).__name__} {reason}, so each rank steps on its own gradients. "
            "Take the steps with an optimizer that DistributedOptimizer has returned",
            RuntimeWarning,
            stacklevel=2,
        )


# These run for every optimizer in the process, and torch.compile traces them.
def _before_any_step(optimizer: Any, args: Any, kwargs: Any) -> Any:
    return _begin_step(optimizer, args, kwargs) if _MARK in optimizer.__dict__ else None


def _after_any_step(optimizer: Any, *_: Any) -> None:
    if _MARK in optimizer.__dict__:
        _end_step(optimizer)


register_optimizer_step_pre_hook(_before_any_step)
register_optimizer_step_post_hook(_after_any_step)
