"""The variables that Roundel itself adds to a program."""

from typing import Any

import tensorflow as tf


def local_variable(shape: Any, dtype: Any, name: str) -> Any:
    """Creates zeros that are not checkpointed. A v1 session initialises them as local variables."""
    with tf.init_scope():
        return tf.compat.v1.Variable(
            tf.zeros(shape, tf.as_dtype(dtype).base_dtype),
            trainable=False,
            collections=[tf.compat.v1.GraphKeys.LOCAL_VARIABLES],
            name=name,
            use_resource=True,
        )
