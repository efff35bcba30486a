"""What depends on the back end, for TensorFlow."""

from typing import Any

import tensorflow as tf

import roundel.tensorflow as binding
from roundel.tensorflow._access import for_keras as access
from roundel.tensorflow._errors import with_tf_errors as with_own_errors
from roundel.tensorflow._updates import Updates
from roundel.tensorflow._window import clear_windows

__all__ = ["Updates", "access", "binding", "clear_windows", "with_own_errors"]

is_stateless = False
"""Whether a step is a pure function of variables that were all made before it."""

now = tf.init_scope
"""A context in which things happen at once, also while a function is being traced."""

to_tensor = tf.convert_to_tensor
recv = binding.recv


def ready_variables() -> Any:
    """A context in which a traced function's new variables get their values at once."""

    def create(next_creator: Any, initial_value: Any, **options: Any) -> Any:
        with now():
            if tf.is_symbolic_tensor(initial_value):  # Early releases of Keras 3 pass no function.
                initial_value = _value_of(initial_value)
            return next_creator(initial_value=initial_value, **options)

    return tf.variable_creator_scope(create)


def _value_of(tensor: Any) -> Any:
    """For a tensor in a function that is being traced, which depends on no argument."""

    def copy() -> Any:
        return tf.__internal__.lift_to_graph([tensor], tf.compat.v1.get_default_graph())[tensor]

    return tf.compat.v1.wrap_function(copy, [])()


def evaluate(tensor: Any) -> Any:
    """Keras 2 can also run on a v1 session."""
    if tf.compat.v1.executing_eagerly_outside_functions():
        return tensor
    return tf.compat.v1.keras.backend.get_session().run(tensor)
