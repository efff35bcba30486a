"""Saves, restores and synchronizes each kind of value that a `TorchState` can hold."""

import copy
from typing import Any

import torch

from roundel import _membership
from roundel._compat import zip_strict
from roundel._process_sets import global_process_set
from roundel.torch._nesting import parameters_of
from roundel.torch._state import (
    broadcast_state,
    broadcast_tree,
    load_replica_state,
    load_state,
    replica_state,
)
from roundel.torch.elastic._tensors import deep_copy, is_instance, is_shard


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


class StateDictHandler(StateHandler):
    """The base of Roundel's own handlers, whose saved copy can go to another process."""

    def __init__(self, value: Any) -> None:
        self.set_value(value)

    def save(self) -> None:
        self._saved = deep_copy(replica_state(self.value))

    def restore(self) -> None:
        # Copy, because an optimizer keeps the tensors that it loads, and would modify the commit.
        load_replica_state(self.value, deep_copy(self._saved))
        # A GradScaler would refuse the next step, if the failed one did not reach update().
        getattr(self.value, "_per_optimizer_states", {}).clear()

    def sync(self) -> None:
        if not self.is_sharded():
            broadcast_state(self.value, 0, "elastic state", global_process_set, None)

    def is_sharded(self) -> bool:
        return False

    def split(self) -> tuple[Any, Any]:
        """Returns the part of the saved copy that is the same on all ranks, and the rest."""
        return None, self._saved

    def merge(self, replicated: Any, own: Any) -> None:
        self._saved = own if replicated is None else replicated


class ModelHandler(StateDictHandler):
    def save(self) -> None:
        if _membership.is_elastic():
            _check_can_recover(self.value)
        super().save()

    def restore(self) -> None:
        for module in self.value.modules():
            if is_instance(module, "fsdp", "FSDPModule") and module._get_fsdp_state()._is_root:
                module.reset_iter_state()
        load_replica_state(self.value, self._saved)
        self.value.zero_grad()

    def is_sharded(self) -> bool:
        return any(map(is_shard, self._saved[0].values()))

    def split(self) -> tuple[Any, Any]:
        """Buffers may differ by rank, as the statistics of batch normalization do."""
        own = copy.copy(self._saved[0])
        names = (name for name, _ in self.value.named_parameters(remove_duplicate=False))
        replicas = [name for name in names if name in own and not is_shard(own[name])]
        modes = [each.training for each in self.value.modules()]
        return {name: own.pop(name) for name in replicas}, [own, *self._saved[1:], modes]

    def merge(self, replicated: Any, own: Any) -> None:
        self._saved = [copy.copy(own[0]), *own[1:-1]]
        self._saved[0].update(replicated)
        # The failure may have come between eval() and train().
        for module, is_training in zip_strict(self.value.modules(), own[-1]):
            module.training = is_training


def _check_can_recover(model: torch.nn.Module) -> None:
    if is_instance(model, "fsdp", "FullyShardedDataParallel"):
        raise TypeError("an elastic job needs FSDP's fully_shard, not FullyShardedDataParallel")
    if is_instance(model, "fsdp", "FSDPModule") and not hasattr(model, "reset_iter_state"):
        raise TypeError(
            f"FSDP in PyTorch {torch.__version__} cannot recover from a failed step. Use 2.16"
        )


class OptimizerHandler(StateDictHandler):
    def restore(self) -> None:
        super().restore()
        self._drop_gradients()

    def is_sharded(self) -> bool:
        return any(map(is_shard, parameters_of(self.value)))

    def split(self) -> tuple[Any, Any]:
        return (None, self._saved) if self.is_sharded() else (self._saved, None)

    def _drop_gradients(self) -> None:
        """They are the failed step's, and the program may call zero_grad() only after step()."""
        for param in parameters_of(self.value):
            param.grad = None


class ZeroHandler(OptimizerHandler):
    """For `ZeroRedundancyOptimizer`, whose `state_dict` would need all shards on one rank."""

    def save(self) -> None:
        groups = self.value.param_groups
        settings = [{key: each[key] for key in each if key != "params"} for each in groups]
        self._saved = deep_copy([self.value.optim.state_dict(), settings])

    def restore(self) -> None:
        shard, settings = deep_copy(self._saved)
        load_state(self.value.optim, shard)
        for group, each in zip_strict(self.value.param_groups, settings):
            group.update(each)
        self._drop_gradients()

    def is_sharded(self) -> bool:
        return True


class SamplerHandler(StateDictHandler):
    def sync(self) -> None:
        super().sync()
        self.reset()  # Loading has already reset the sampler on the other ranks.

    def reset(self) -> None:
        self.value.reset()


class GeneratorHandler(StateDictHandler):
    def save(self) -> None:
        self._saved = [self.value.get_state()]

    def restore(self) -> None:
        self.value.set_state(self._saved[0].clone())

    def sync(self) -> None:
        own: torch.Tensor = self.value.get_state()
        self.value.set_state(broadcast_tree(own, 0, "elastic state", global_process_set, None))
