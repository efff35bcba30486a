"""`TorchState`, and the handlers that commit its models, optimizers and samplers."""

import copy
from collections.abc import Iterable
from typing import Any, TypeAlias

import torch

from roundel._process_sets import global_process_set
from roundel.common.elastic import ObjectState
from roundel.torch._nesting import optimizers_in
from roundel.torch._state import broadcast_state, has_state, load_replica_state, replica_state
from roundel.torch.elastic.sampler import ElasticSampler

__all__ = ["StateHandler", "TorchState", "get_handler_registry", "set_handler_registry"]


class StateHandler:
    """Implements the methods of a `State` for one `value`, which it updates in place."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def set_value(self, value: Any) -> None:
        """Replaces the value and saves it."""
        self.value = value
        self.save()

    def save(self) -> None:
        """Copies the value locally."""
        raise NotImplementedError

    def restore(self) -> None:
        """Rolls the value back to the saved copy."""
        raise NotImplementedError

    def sync(self) -> None:
        """Copies rank 0's value to all ranks."""
        raise NotImplementedError

    def reset(self) -> None:
        """Adapts the value to a new rank and size."""


class _StateDictHandler(StateHandler):
    def __init__(self, value: Any) -> None:
        self.set_value(value)

    def save(self) -> None:
        self._saved = copy.deepcopy(replica_state(self.value))

    def restore(self) -> None:
        # Copy, because an optimizer keeps the tensors that it loads, and would modify the commit.
        load_replica_state(self.value, copy.deepcopy(self._saved))

    def sync(self) -> None:
        broadcast_state(self.value, 0, "elastic state", global_process_set, None)


class _ModelHandler(_StateDictHandler):
    def restore(self) -> None:
        load_replica_state(self.value, self._saved)
        self.value.zero_grad()


class _OptimizerHandler(_StateDictHandler):
    def restore(self) -> None:
        super().restore()
        # Drop the failed step's gradients. The program may call zero_grad() only after step().
        for group in self.value.param_groups:
            for param in group["params"]:
                param.grad = None


class _SamplerHandler(_StateDictHandler):
    def sync(self) -> None:
        super().sync()
        self.reset()  # Loading has already reset the sampler on the other ranks.

    def reset(self) -> None:
        self.value.reset()


_Entry: TypeAlias = tuple[type, type[StateHandler]]
_registry: list[_Entry] = [
    (torch.nn.Module, _ModelHandler),
    (torch.optim.Optimizer, _OptimizerHandler),
    (ElasticSampler, _SamplerHandler),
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
            return handler(value)
    if not has_state(value):
        return None
    return _OptimizerHandler(value) if optimizers_in(value) else _StateDictHandler(value)


class TorchState(ObjectState):
    """An `ObjectState` that restores every value with a `state_dict` in place.

    That covers models, optimizers, samplers, schedulers and scalers.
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
