"""Accumulates gradients over a window of backward passes, so that ranks reduce only the sum."""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from roundel._compat import zip_strict
from roundel._policy import ReductionPolicy
from roundel._variables import Access
from roundel.tensorflow._local_variable import local_variable
from roundel.tensorflow._reductions import is_sparse


class GradientAccumulator:
    def __init__(self, policy: ReductionPolicy) -> None:
        self._policy = policy
        # Keyed by the variables' ids, because an optimizer may update several lists in turn.
        self._counts: dict[tuple[int, ...], Any] = {}
        # Each sum is paired with its variable, which keeps the variable's id from being reused.
        self._sums: dict[int, tuple[Any, Any]] = {}
        _accumulators.add(self)

    def clear(self, access: Access) -> None:
        for variable in (*self._counts.values(), *(zeros for zeros, _ in self._sums.values())):
            access.write(variable, np.zeros(variable.shape, variable.dtype.as_numpy_dtype))

    def count(self, variables: Sequence[Any]) -> Any:
        """Counts a pass, and returns its index within the window."""
        key = tuple(map(id, variables))
        if key not in self._counts:
            self._counts[key] = local_variable([], tf.int64, "passes")
        return (self._counts[key].assign_add(1) - 1) % self._policy.passes

    def add(self, gradients: Sequence[Any], variables: Sequence[Any]) -> tuple[Any, list[Any]]:
        """Adds one pass. Returns whether it ends the window, and the window's sums so far."""
        if any(map(is_sparse, gradients)) and not self._policy.sparse_as_dense:
            raise ValueError(
                "with backward_passes_per_step, IndexedSlices need sparse_as_dense=True"
            )
        is_last = tf.equal(self.count(variables), self._policy.passes - 1)
        sums: list[Any] = []
        stores = []
        for gradient, variable in zip_strict(gradients, variables):
            if gradient is not None and id(variable) not in self._sums:
                zeros = local_variable(variable.shape, variable.dtype, "gradient_sum")
                self._sums[id(variable)] = (zeros, variable)
            if id(variable) not in self._sums:
                sums.append(None)
                continue
            stored = self._sums[id(variable)][0]
            total = stored + (0 if gradient is None else tf.convert_to_tensor(gradient))
            stores.append(stored.assign(tf.where(is_last, tf.zeros_like(total), total)))
            sums.append(total / self._policy.passes if self._policy.average_passes else total)
        with tf.control_dependencies(stores):
            return tf.identity(is_last), sums


_accumulators: weakref.WeakSet[GradientAccumulator] = weakref.WeakSet()


def clear_accumulators(access: Access) -> None:
    """Drops all accumulated passes, which a new worker of an elastic job has not run."""
    for accumulator in _accumulators:
        accumulator.clear(access)
