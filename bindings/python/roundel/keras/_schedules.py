"""Callbacks that change the learning rate."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from roundel import _info
from roundel.keras._loader import backend, keras
from roundel.keras._mixins import unwrap


class LearningRateScheduleCallback(keras.callbacks.Callback):
    """Sets the rate to `initial_lr * multiplier(epoch)` from `start_epoch` until `end_epoch`.

    A number m as `multiplier` means `m ** (epoch - start_epoch)`. Without `staircase`, the rate
    changes at every batch, using fractional epochs. `momentum_correction` rescales the accumulated
    momentum from the old rate to the new one.
    """

    _detected_steps: int | None = None

    def __init__(
        self,
        initial_lr: float,
        multiplier: float | Callable[[float], float],
        start_epoch: float = 0,
        end_epoch: float | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__()
        if initial_lr is None:
            raise ValueError("initial_lr is required")
        self.initial_lr = initial_lr
        self.multiplier = (
            multiplier
            if callable(multiplier)
            else functools.partial(_power, multiplier, start_epoch)
        )
        self.start_epoch = start_epoch
        self.end_epoch = end_epoch
        self.staircase = staircase
        self.momentum_correction = momentum_correction
        self.steps_per_epoch = steps_per_epoch
        self.current_epoch = 0
        self._usual_momentum: Any = None

    def on_train_begin(self, logs: Any = None) -> None:
        if not hasattr(self._optimizer.learning_rate, "assign"):
            raise ValueError(f"{type(self).__name__} needs an optimizer whose rate is a number")
        # Detect it again in each fit, which may have other data.
        if not self.steps_per_epoch or self.steps_per_epoch == self._detected_steps:
            self.steps_per_epoch = self._detected_steps = (
                self._detect_steps() or self._detected_steps
            )
        if not self.staircase and not self.steps_per_epoch:
            raise ValueError(
                f"{type(self).__name__} needs steps_per_epoch for data of unknown size"
            )

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.current_epoch = epoch

    def on_batch_begin(self, batch: int, logs: Any = None) -> None:
        epoch = self.current_epoch
        if epoch < self.start_epoch or (self.end_epoch is not None and epoch >= self.end_epoch):
            return
        if not self.staircase:
            self._set_rate(epoch + batch / (self.steps_per_epoch or 1))
        elif batch == 0:
            self._set_rate(epoch)

    def on_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._usual_momentum is not None:
            backend.access().write(self._optimizer.momentum, self._usual_momentum)
            self._usual_momentum = None

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if logs is not None:
            logs["lr"] = self._rate()

    @property
    def _optimizer(self) -> Any:
        return unwrap(self.model.optimizer)

    def _detect_steps(self) -> int | None:
        steps: int | None = self.params.get("steps")
        samples, batch_size = self.params.get("samples"), self.params.get("batch_size")
        if not steps and samples and batch_size:  # Keras 2 on a v1 session.
            steps = math.ceil(samples / batch_size)
        return steps

    def _rate(self) -> float:
        return float(backend.access().read(self._optimizer.learning_rate))

    def _set_rate(self, epoch: float) -> None:
        old, new = self._rate(), self.initial_lr * self.multiplier(epoch)
        backend.access().write(self._optimizer.learning_rate, new)
        if not self.momentum_correction or old == 0 or self._rate() == old:
            return
        momentum: Any = getattr(self._optimizer, "momentum", 0)
        if hasattr(momentum, "assign"):
            self._usual_momentum = np.array(backend.access().read(momentum))
            backend.access().write(momentum, self._usual_momentum * (new / old))
        elif momentum:
            # The momentum is a constant in the traced step, so scale its slots instead.
            slots = getattr(
                self._optimizer, "momentums", getattr(self._optimizer, "_momentums", [])
            )
            for slot in (each for each in slots if each is not None):
                slot.assign(slot * (new / old))


def _power(base: float, start_epoch: float, epoch: float) -> Any:
    return base ** (epoch - start_epoch)


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Raises the rate at every batch, from `initial_lr / size()` to `initial_lr`."""

    def __init__(
        self,
        initial_lr: float,
        warmup_epochs: float = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
    ) -> None:
        # A bound method follows the callback into a copy or a pickle, and a closure does not.
        multiplier = functools.partial(self._warmup_multiplier, warmup_epochs)
        super().__init__(
            initial_lr, multiplier, 0, warmup_epochs, False, momentum_correction, steps_per_epoch
        )
        self.verbose = verbose

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        super().on_epoch_end(epoch, logs)
        if self.verbose > 0 and epoch + 1 == self.end_epoch and _info.rank() == 0:
            print(f"\nEpoch {epoch + 1}: the learning rate has warmed up to {self._rate():g}.")

    def _warmup_multiplier(self, warmup_epochs: float, epoch: float) -> float:
        # Count this batch as done, so that the warm-up's last batch reaches the full rate.
        progress = (epoch + 1 / (self.steps_per_epoch or 1)) / warmup_epochs
        return (1 + progress * (_info.size() - 1)) / _info.size()
