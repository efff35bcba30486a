"""What a Keras optimizer on TensorFlow needs around its update."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from roundel._policy import Policy
from roundel.tensorflow import _access
from roundel.tensorflow._library import untraced
from roundel.tensorflow._reducer import Reducer
from roundel.tensorflow._window import Window


class Updates:
    def __init__(self, policy: Policy) -> None:
        self.reducer = Reducer(policy)
        self._window = Window(policy)

    @untraced
    def step(
        self,
        gradients: Sequence[Any],
        variables: Sequence[Any],
        update: Callable[[list[Any]], Any],
        skip: Callable[[], Any],
        reduced: bool = False,
    ) -> Any:
        """Calls `update` with reduced gradients, or `skip` on all but a window's last pass."""
        reduce = list if reduced else self.reducer.remainder(gradients, variables)
        if self.reducer.policy.passes == 1:
            return update(reduce(gradients))
        is_last, sums = self._window.add(gradients, variables)
        if not tf.compat.v1.executing_eagerly_outside_functions():
            with tf.init_scope():  # Keras's session initialises only the variables that Keras made.
                self._window.clear(_access.for_keras())
        return either(is_last, lambda: update(reduce(sums)), skip)


def either(condition: Any, first: Callable[[], Any], second: Callable[[], Any]) -> Any:
    """`tf.cond` for functions that are called for their effect, and may return ops or nothing."""

    def branch(function: Callable[[], Any]) -> Any:
        with tf.control_dependencies([op for op in [function()] if _is_runnable(op)]):
            return tf.constant(True)

    return tf.group(tf.cond(condition, lambda: branch(first), lambda: branch(second)))


def _is_runnable(result: Any) -> bool:
    return isinstance(result, tf.Operation | tf.Tensor | tf.Variable)
