"""Callbacks for `Model.fit`. Every rank must use the callbacks that communicate."""

from __future__ import annotations

import functools
import numbers
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

from roundel import _job
from roundel._objects import allgather_object
from roundel._process_sets import ProcessSet, global_process_set
from roundel._variables import broadcast_values
from roundel.keras._loader import backend, is_keras_2, keras
from roundel.keras._mixins import Distributed, unwrap
from roundel.keras._schedules import LearningRateScheduleCallback, LearningRateWarmupCallback
from roundel.keras._state import build_on_all_ranks, variables_of

__all__ = [
    "BestModelCheckpoint",
    "BroadcastGlobalVariablesCallback",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
]


class BroadcastGlobalVariablesCallback(keras.callbacks.Callback):
    """Broadcasts the root's weights and optimizer state before the first update."""

    _broadcast_model: Any = None
    _is_copy = False

    def __init__(
        self,
        root_rank: int,
        device: str = "",
        local_variables: Iterable[Any] | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> None:
        super().__init__()
        self.root_rank = root_rank
        self.broadcast_done = False
        self._epoch = _job.epoch
        self._local = list(local_variables or ())
        self._members = process_set
        self._waiting: list[Any] = []  # Optimizers that broadcast before their first update.

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy has yet to broadcast, whatever the original has done."""
        self.__dict__.update(state, broadcast_done=False, _waiting=[], _is_copy=True)

    def register_local_var(self, var: Any) -> None:
        """Excludes the variable from the broadcast."""
        self._local.append(var)

    def on_train_begin(self, logs: Any = None) -> None:
        # Broadcast again if the job's epoch has changed: an elastic job may have a new worker.
        is_same_model = self._broadcast_model is None or self._broadcast_model is self.model
        self._warn_if_training_is_local()
        if self.broadcast_done and self._epoch == _job.epoch and is_same_model:
            return
        self.broadcast_done, self._epoch, self._broadcast_model = False, _job.epoch, self.model
        own = self.model.optimizer
        self._waiting = self._other_optimizers()
        if backend.with_binding_errors(build_on_all_ranks)(self.model, own, self._members):
            if backend.is_stateless:  # A stateless step cannot assign, so broadcast all now.
                self._broadcast(own, *self._waiting)
                self._waiting = []
            else:
                self._broadcast(own)
            self.broadcast_done = not self._waiting
        elif isinstance(unwrap(own), Distributed):
            self._waiting.append(own)
        if self._waiting:
            self._broadcast_once_built()

    def on_batch_end(self, batch: int, logs: Any = None) -> None:
        # Covers weights created after the first update, and a step that was already traced.
        if self.broadcast_done:
            return
        for optimizer in self._waiting:
            unwrap(optimizer)._reduction_state.before_next_update = None
        self._broadcast(self.model.optimizer, *self._other_optimizers())
        self.broadcast_done = True

    def _warn_if_training_is_local(self) -> None:
        """A `train_step` of the program's own may reduce the gradients in some other way."""
        step = getattr(self.model.train_step, "__func__", None)
        is_plain = not isinstance(unwrap(self.model.optimizer), Distributed)
        if is_plain and step is keras.Model.train_step and len(self._members.ranks) > 1:
            warnings.warn(
                "the model's optimizer is not distributed, so each rank trains on its own "
                "gradients. A copied, loaded or recompiled model needs DistributedOptimizer again",
                RuntimeWarning,
                stacklevel=2,
            )

    def _other_optimizers(self) -> list[Any]:
        """Returns the distributed optimizers that are model attributes, such as a GAN's two."""
        return [
            each
            for each in vars(self.model).values()
            if isinstance(unwrap(each), Distributed)
            and unwrap(each) is not unwrap(self.model.optimizer)
            and unwrap(each)._policy.process_set.ranks == self._members.ranks
        ]

    def _broadcast_once_built(self) -> None:
        """Defers the broadcast until the first batch has created the remaining variables."""
        for optimizer in self._waiting:
            action = functools.partial(self._broadcast_if_all_built, optimizer)
            unwrap(optimizer)._reduction_state.before_next_update = action
        if is_keras_2:  # Keras 2 already initialises new variables immediately.
            return
        original = self.model.train_function

        def first_step(*arguments: Any) -> Any:
            self.model.train_function = original
            with backend.eager_variables():
                return original(*arguments)

        self.model.train_function = first_step

    def _broadcast_if_all_built(self, optimizer: Any) -> None:
        """Compares variable counts first: the root may have restored layers that others lack."""
        try:
            count = len(self._shared_variables(optimizer))
        except ValueError:  # Keras 2 cannot list weights while a nested model is unbuilt.
            count = None
        counts = backend.with_binding_errors(allgather_object)(count, "built", self._members)
        if None not in counts and len(set(counts)) == 1:
            self._broadcast(optimizer)

    def _broadcast(self, *optimizers: Any) -> None:
        send = backend.with_binding_errors(broadcast_values)
        send(self._shared_variables(*optimizers), backend.access(), self.root_rank, self._members)

    def _shared_variables(self, *optimizers: Any) -> list[Any]:
        local, variables = set(map(id, self._local)), variables_of(self.model, *optimizers)
        if self._is_copy and local and local.isdisjoint(map(id, variables)):
            raise ValueError(
                "this BroadcastGlobalVariablesCallback is a copy, and so are its local variables. "
                "Create a new one with the variables of this model"
            )
        return [each for each in variables if id(each) not in local]


class MetricAverageCallback(keras.callbacks.Callback):
    """Replaces each metric with its average over the members at the end of every epoch.

    Members that lack a metric do not count. List this callback before those that read the metrics.
    """

    def __init__(self, device: str = "", process_set: ProcessSet = global_process_set) -> None:
        super().__init__()
        self._members = process_set

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        logs = {} if logs is None else logs
        own = {name: np.asarray(value) for name, value in logs.items() if _is_numeric(value)}
        all_logs = backend.with_binding_errors(allgather_object)(own, "metrics", self._members)
        for name in own:
            mean = np.mean([each[name] for each in all_logs if name in each], 0, np.float64)
            logs[name] = mean if mean.ndim else float(mean)


def _is_numeric(value: Any) -> bool:
    return isinstance(value, numbers.Real) or (
        hasattr(value, "__array__") and np.asarray(value).dtype.kind in "iuf"
    )


class BestModelCheckpoint(keras.callbacks.ModelCheckpoint):
    """Saves the model only when it is the best so far. Set `filepath` before training."""

    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: str | int = "epoch",
    ) -> None:
        super().__init__(
            "unset.weights.h5" if save_weights_only else "unset.keras",  # Keras checks the suffix.
            monitor=monitor,
            verbose=verbose,
            save_best_only=True,
            save_weights_only=save_weights_only,
            mode=mode,
            save_freq=save_freq,
        )
        self.filepath = None

    def on_train_begin(self, logs: Any = None) -> None:
        if self.filepath is None:
            raise ValueError("set the filepath of BestModelCheckpoint before training")
        super().on_train_begin(logs)
