"""Callbacks for `Model.fit`. Those that communicate must be given on every rank."""

import functools
import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np

from roundel import _job
from roundel._objects import allgather_object
from roundel._process_sets import ProcessSet, global_process_set
from roundel._variables import broadcast_values
from roundel.keras._flavor import backend, is_keras_2, keras
from roundel.keras._mixins import Distributed, core_of
from roundel.keras._schedules import LearningRateScheduleCallback, LearningRateWarmupCallback
from roundel.keras._state import build_alike, variables_of

__all__ = [
    "BestModelCheckpoint",
    "BroadcastGlobalVariablesCallback",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
]


class BroadcastGlobalVariablesCallback(keras.callbacks.Callback):
    """Gives all members the root's weights and optimizer state before the first update."""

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
        self._waiting: list[Any] = []
        """The optimizers that broadcast when they are first applied."""

    def register_local_var(self, var: Any) -> None:
        """It keeps its value on each rank."""
        self._local.append(var)

    def on_train_begin(self, logs: Any = None) -> None:
        # An elastic job may have gained a worker since, for which it is not done.
        if self.broadcast_done and self._epoch == _job.epoch:
            return
        self.broadcast_done, self._epoch = False, _job.epoch
        own = self.model.optimizer
        self._waiting = self._other_optimizers()
        if backend.with_own_errors(build_alike)(self.model, own, self._members):
            if backend.is_stateless:  # Such a step makes no variables, and cannot be given values.
                self._broadcast(own, *self._waiting)
                self._waiting = []
            else:
                self._broadcast(own)
            self.broadcast_done = not self._waiting
        elif isinstance(core_of(own), Distributed):
            self._waiting.append(own)
        if self._waiting:
            self._broadcast_once_built()

    def on_batch_end(self, batch: int, logs: Any = None) -> None:
        """For weights that no update has sent: the step made them later, or was already traced."""
        if self.broadcast_done:
            return
        for optimizer in self._waiting:
            core_of(optimizer)._exchange.before_next_update = None
        self._broadcast(self.model.optimizer, *self._other_optimizers())
        self.broadcast_done = True

    def _other_optimizers(self) -> list[Any]:
        """Those for a `train_step` of the model's own, such as a GAN's two."""
        return [
            each
            for each in vars(self.model).values()
            if isinstance(core_of(each), Distributed)
            and core_of(each) is not core_of(self.model.optimizer)
            and core_of(each)._policy.process_set.ranks == self._members.ranks
        ]

    def _broadcast_once_built(self) -> None:
        """The first batch builds the rest. A traced step does so before it computes anything."""
        for optimizer in self._waiting:
            action = functools.partial(self._broadcast_if_alike, optimizer)
            core_of(optimizer)._exchange.before_next_update = action
        if is_keras_2:  # Whose variables are always ready.
            return
        usual = self.model.train_function

        def first_step(*arguments: Any) -> Any:
            self.model.train_function = usual
            with backend.ready_variables():
                return usual(*arguments)

        self.model.train_function = first_step

    def _broadcast_if_alike(self, optimizer: Any) -> None:
        """The root may have restored a part of the model that the others have yet to build."""
        try:
            count = len(self._shared(optimizer))
        except ValueError:  # Keras 2 lists no weights while a model inside is not built.
            count = None
        counts = backend.with_own_errors(allgather_object)(count, "built", self._members)
        if None not in counts and len(set(counts)) == 1:
            self._broadcast(optimizer)

    def _broadcast(self, *optimizers: Any) -> None:
        send = backend.with_own_errors(broadcast_values)
        send(self._shared(*optimizers), backend.access(), self.root_rank, self._members)

    def _shared(self, *optimizers: Any) -> list[Any]:
        local = set(map(id, self._local))
        return [each for each in variables_of(self.model, *optimizers) if id(each) not in local]


class MetricAverageCallback(keras.callbacks.Callback):
    """Averages each metric, in place, over the members that have it, at the end of an epoch.

    List it before the callbacks that read the metrics.
    """

    def __init__(self, device: str = "", process_set: ProcessSet = global_process_set) -> None:
        super().__init__()
        self._members = process_set

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        logs = {} if logs is None else logs
        own = {name: np.asarray(value) for name, value in logs.items() if _is_numeric(value)}
        all_logs = backend.with_own_errors(allgather_object)(own, "metrics", self._members)
        for name in own:
            mean = np.mean([each[name] for each in all_logs if name in each], 0, np.float64)
            logs[name] = mean if mean.ndim else float(mean)


def _is_numeric(value: Any) -> bool:
    return isinstance(value, numbers.Real) or (
        hasattr(value, "__array__") and np.asarray(value).dtype.kind in "iuf"
    )


class BestModelCheckpoint(keras.callbacks.ModelCheckpoint):
    """Saves only the best model so far. Set its `filepath` before training."""

    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: str | int = "epoch",
    ) -> None:
        super().__init__(
            "unset.weights.h5" if save_weights_only else "unset.keras",  # Keras checks the ending.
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
