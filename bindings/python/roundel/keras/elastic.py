"""Elastic training with Keras."""

import weakref
from typing import Any

from roundel.common.elastic import State
from roundel.keras._loader import backend, keras
from roundel.keras._state import KerasState

__all__ = [
    "CommitStateCallback",
    "KerasState",
    "UpdateBatchStateCallback",
    "UpdateEpochStateCallback",
    "run",
]

run = backend.binding.elastic.run


class _Counter(keras.callbacks.Callback):
    """Base of the callbacks that keep a position in the state.

    A commit must hold the position that matches its weights, in any callback order. So a batch is
    counted when it begins, and `CommitStateCallback` calls `count_epoch` before it commits.
    """

    def __init__(self, state: Any) -> None:
        super().__init__()
        self.state = state
        self.is_in_last_batch = False

    def on_train_begin(self, logs: Any = None) -> None:
        _counters.setdefault(self.state, weakref.WeakValueDictionary())[type(self)] = self

    def count_epoch(self) -> None:
        """Records the end of an epoch. Must be idempotent."""
        raise NotImplementedError

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.count_epoch()


_counters: weakref.WeakKeyDictionary[State, weakref.WeakValueDictionary[type, _Counter]] = (
    weakref.WeakKeyDictionary()
)


class UpdateEpochStateCallback(_Counter):
    """Keeps the number of finished epochs in `state.epoch`, across all calls of `fit`."""

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._finished = self.state.epoch

    def count_epoch(self) -> None:
        self.state.epoch = self._finished + 1


class UpdateBatchStateCallback(_Counter):
    """Counts the epoch's batches in `state.batch`, and shortens a resumed epoch by that many."""

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._skipped = self.state.batch

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self.state.batch = self._skipped + batch + 1
        steps = self.params.get("steps")
        self.is_in_last_batch = steps is not None and self.state.batch >= steps

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        # Keras cannot stop just one epoch. The sentinel marks this stop as ours, to be undone.
        if self._skipped and self.is_in_last_batch and not self.model.stop_training:
            self.model.stop_training = _END_OF_EPOCH

    def count_epoch(self) -> None:
        self.state.batch = 0
        if self.model.stop_training is _END_OF_EPOCH:
            self.model.stop_training = False


_END_OF_EPOCH = object()


class CommitStateCallback(keras.callbacks.Callback):
    """Commits after every `batches_per_commit` batches, and at the end of each epoch."""

    def __init__(self, state: State, batches_per_commit: int = 1) -> None:
        super().__init__()
        if batches_per_commit < 1:
            raise ValueError(f"batches_per_commit must be 1 or more, not {batches_per_commit}")
        self.state = state
        self.batches_per_commit = batches_per_commit
        self._batches = 0

    def on_train_begin(self, logs: Any = None) -> None:
        self._batches = 0  # Match a worker that has just joined.

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._batches += 1
        # An epoch with no batches left cannot be resumed, so on_epoch_end commits the last batch.
        is_last = any(counter.is_in_last_batch for counter in self._counters())
        if self._batches % self.batches_per_commit == 0 and not is_last:
            self.state.commit()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        for counter in self._counters():
            counter.count_epoch()
        self.state.commit()

    def _counters(self) -> list[_Counter]:
        return list(_counters[self.state].values()) if self.state in _counters else []
