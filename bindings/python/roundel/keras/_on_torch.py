"""The PyTorch implementation of the backend interface in `_on_tensorflow.py`."""

import contextlib
import weakref
from typing import Any

import keras
import torch

import roundel.torch as binding
from roundel._policy import ReductionPolicy, Skip, Tensors, Update
from roundel._variables import EAGER, Access

is_stateless = False
eager_scope = eager_variables = contextlib.nullcontext
to_tensor = keras.ops.convert_to_tensor


def with_binding_errors(function: Any) -> Any:
    return function


def recv(like: Any, **options: Any) -> Any:
    return binding.recv(torch.empty_like(like), **options)


def access() -> Access:
    return EAGER


def clear_accumulators(_: Access) -> None:
    for updater in _updaters:
        updater.accumulated.clear()


class Updater:
    def __init__(self, policy: ReductionPolicy) -> None:
        self._policy = policy
        # The pass count and gradient sums of the current window, keyed by the variables' ids.
        self.accumulated: dict[tuple[int, ...], tuple[int, list[Any]]] = {}
        _updaters.add(self)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, gradients: Tensors, variables: Tensors, update: Update, skip: Skip) -> Any:
        """Calls `update` with reduced gradients on a window's last pass, and `skip` on others."""
        key = tuple(map(id, variables))
        passes, sums = self.accumulated.pop(key, (0, [None] * len(variables)))
        with torch.no_grad():
            sums = list(map(_add, sums, gradients))
            if passes + 1 < self._policy.passes:
                # Clone, because the program may zero its gradients in place.
                self.accumulated[key] = (passes + 1, [s if s is None else s.clone() for s in sums])
                return skip()
            if self._policy.average_passes:
                sums = [each if each is None else each / self._policy.passes for each in sums]
            reduced = self._reduce(sums, variables) if self._policy.communicates() else sums
        return update(reduced)

    def _reduce(self, gradients: list[Any], variables: Tensors) -> list[Any]:
        policy, members = self._policy, self._policy.process_set
        local = policy.are_local(variables)
        if policy.scale_local_gradients:
            for index, gradient in enumerate(gradients):
                if local[index] and gradient is not None:
                    gradients[index] = gradient / len(members.ranks)

        # Agree on which gradients exist, because a branch may omit some on this rank.
        own = torch.tensor([each is not None for each in gradients], device="cpu")
        used = binding.allreduce_(own, name="gradients.kinds", op=binding.Max, process_set=members)
        shared = [index for index, flag in enumerate(used.tolist()) if flag and not local[index]]
        dense = [
            torch.zeros_like(variables[i].value)
            if gradients[i] is None
            else gradients[i].to_dense()
            for i in shared
        ]
        reduced = policy.allreduce(binding.grouped_allreduce, dense)
        for index, gradient in zip(shared, reduced, strict=True):
            gradients[index] = gradient
        return gradients


_updaters: weakref.WeakSet[Updater] = weakref.WeakSet()


def _add(total: Any, gradient: Any) -> Any:
    return gradient if total is None else total if gradient is None else total + gradient
