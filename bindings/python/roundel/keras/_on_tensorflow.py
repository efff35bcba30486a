"""The backend interface that `roundel.keras` uses, implemented for TensorFlow."""

from typing import Any

import tensorflow as tf

import roundel.tensorflow as binding
from roundel.tensorflow._accumulator import clear_accumulators
from roundel.tensorflow._errors import with_tf_errors as with_binding_errors
from roundel.tensorflow._updater import Updater
from roundel.tensorflow._variables import keras_access as access

__all__ = ["Updater", "access", "binding", "clear_accumulators", "with_binding_errors"]

is_stateless = False  # True if a step is a pure function of variables that already exist.
eager_scope = tf.init_scope  # A context that runs ops immediately, even during tracing.
to_tensor = tf.convert_to_tensor
recv = binding.recv


def eager_variables() -> Any:
    """Returns a context in which variables created during tracing are initialised immediately."""

    def create(next_creator: Any, initial_value: Any, **options: Any) -> Any:
        with eager_scope():
            # Early Keras 3 passes a tensor, not a callable.
            if tf.is_symbolic_tensor(initial_value):
                initial_value = _value_of(initial_value)
            return next_creator(initial_value=initial_value, **options)

    return tf.variable_creator_scope(create)


def _value_of(tensor: Any) -> Any:
    """Evaluates a tensor of the function being traced. It must not depend on any argument."""

    def copy() -> Any:
        return tf.__internal__.lift_to_graph([tensor], tf.compat.v1.get_default_graph())[tensor]

    return tf.compat.v1.wrap_function(copy, [])()
