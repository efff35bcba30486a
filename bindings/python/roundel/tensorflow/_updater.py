"""Accumulates and reduces gradients before the update of a Keras optimizer on TensorFlow."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from roundel._graph_step import StepSettings
from roundel._policy import ReductionPolicy, Skip, Tensors, Update
from roundel.tensorflow._accumulator import GradientAccumulator
from roundel.tensorflow._library import no_autograph
from roundel.tensorflow._reducer import Reducer
from roundel.tensorflow._variables import keras_access


class Updater:
    def __init__(self, policy: ReductionPolicy) -> None:
        self.reducer = Reducer(policy)
        self._accumulator = GradientAccumulator(policy)

    @no_autograph
    def step(
        self,
        gradients: Tensors,
        variables: Tensors,
        update: Update,
        skip: Skip,
        settings: StepSettings,
        reduced: bool = False,
    ) -> Any:
        """Calls `update` with reduced gradients on a window's last pass, and `skip` on others."""
        reduce = list if reduced else self.reducer.pending_reduction(gradients, variables, settings)
        if self.reducer.policy.passes == 1:
            return update(reduce(gradients))
        is_last, sums = self._accumulator.add(gradients, variables)
        if not tf.compat.v1.executing_eagerly_outside_functions():
            with tf.init_scope():  # Keras's session initialises only Keras's own variables.
                self._accumulator.clear(keras_access())
        return cond_op(is_last, lambda: update(reduce(sums)), skip)


def cond_op(condition: Any, first: Callable[[], Any], second: Callable[[], Any]) -> Any:
    """A `tf.cond` whose branches run for their side effects, and may return an op or None."""

    def branch(function: Callable[[], Any]) -> Any:
        with tf.control_dependencies([op for op in [function()] if _is_runnable(op)]):
            return tf.constant(True)

    return tf.group(tf.cond(condition, lambda: branch(first), lambda: branch(second)))


def _is_runnable(result: Any) -> bool:
    return isinstance(result, (tf.Operation, tf.Tensor, tf.Variable))
