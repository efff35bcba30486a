"""The PyTorch implementation of the backend interface in `_on_tensorflow.py`."""

import contextlib
import weakref
from typing import Any

import keras
import torch

import roundel.torch as binding
from roundel import _native
from roundel._compression import split_compression
from roundel._graph_step import StepSettings, name_of
from roundel._policy import ReductionPolicy, Skip, Tensors, Update
from roundel._process_sets import id_of
from roundel._variables import EAGER, Access
from roundel.common.exceptions import MismatchError
from roundel.torch._autograd import collectives
from roundel.torch._gradient import DENSE
from roundel.torch._guard import Guard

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
        self._reducer: _native.Reducer | None = None
        self._indices: list[int] = []  # In the reducer, by position.
        self._guard = Guard(policy.process_set, is_before_update=True)
        _updaters.add(self)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(
        self,
        gradients: Tensors,
        variables: Tensors,
        update: Update,
        skip: Skip,
        settings: StepSettings,
    ) -> Any:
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
            if self._policy.communicates():
                sums = self._reduce(sums, variables, settings)
        return update(sums)

    def _check_replicas(
        self, variables: Tensors, local: list[bool], settings: StepSettings
    ) -> None:
        shared = [position for position, is_local in enumerate(local) if not is_local]
        self._guard.check_replicas(
            [variables[position].value for position in shared],
            lambda index: name_of(variables[shared[index]], shared[index]),
            map(to_tensor, settings.learning_rates),
        )

    def _reduce(
        self, gradients: list[Any], variables: Tensors, settings: StepSettings
    ) -> list[Any]:
        policy, members = self._policy, self._policy.process_set
        local = policy.are_local(variables)
        if policy.scale_local_gradients:
            for index, gradient in enumerate(gradients):
                if local[index] and gradient is not None:
                    gradients[index] = gradient / len(members.ranks)

        # Ranks match gradients by position, because they may name their layers differently.
        reducer = self._reducer = self._reducer or _native.reducer_create(
            collectives._framework, "gradients"
        )
        (dtype, on_cpu), sent = split_compression(policy.compression), {}
        for position in range(len(self._indices), len(variables)):
            name = f"gradients.{position}"
            self._indices.append(_native.reducer_add(reducer, name, policy.reduction, 0, dtype))

        def send(position: int, gradient: Any) -> None:
            # Clone, because the reduction is in place and the gradient is the program's.
            compressor = on_cpu if gradient.is_cpu else policy.compression
            tensor, context = compressor.compress(gradient.to_dense().clone())
            sent[position] = compressor, tensor, context
            _native.reducer_ready(reducer, (self._indices[position],), (tensor,), DENSE)

        _native.reducer_reset(reducer, id_of(members))
        for position, gradient in enumerate(gradients):
            if gradient is not None and not local[position]:
                send(position, gradient)
        lowest, highest, wanted = _native.reducer_agree(reducer, (hash(tuple(local)),))
        if lowest != highest:
            _native.reducer_cancel(reducer)
            raise MismatchError("the ranks apply gradients to different numbers of variables")
        for index, _ in wanted:
            position = self._indices.index(index)
            send(position, torch.zeros_like(variables[position].value))
        _native.reducer_finish(reducer)
        for position, (compressor, tensor, context) in sent.items():
            gradients[position] = compressor.decompress(tensor, context)
        self._guard.check_gradients(reducer, bool(settings.is_loss_scaled))
        self._check_replicas(variables, local, settings)
        return gradients


_updaters: weakref.WeakSet[Updater] = weakref.WeakSet()


def _add(total: Any, gradient: Any) -> Any:
    return gradient if total is None else total if gradient is None else total + gradient
