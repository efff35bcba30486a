"""Reads and writes variables immediately, without adding ops to a graph."""

from typing import Any

import tensorflow as tf

from roundel._variables import EAGER, Access


def in_session(session: Any) -> Access:
    def write(variable: Any, value: Any) -> None:
        session.run(variable.initializer, {variable.initializer.inputs[1]: value})

    return Access(session.run, write, session.run)


def for_keras() -> Access:
    """Returns eager access, or access through the v1 session that Keras 2 may be running on."""
    if tf.compat.v1.executing_eagerly_outside_functions():
        return EAGER
    return in_session(tf.compat.v1.keras.backend.get_session())
