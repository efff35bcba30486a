"""The ways in which TensorFlow runs a program, and the job that its tests share."""

import contextlib

import tensorflow as tf

MODES = ["eager", "function", "session"]
"""A fourth mode, "xla", has rules of its own for shapes, order and errors."""
SETTINGS = {"TF_NUM_INTEROP_THREADS": 1, "TF_NUM_INTRAOP_THREADS": 1, "ROUNDEL_DEADLOCK_TIMEOUT": 5}
"""With one thread, any kernel that blocks it is found out."""


@contextlib.contextmanager
def session():
    with tf.Graph().as_default(), tf.compat.v1.Session() as opened:
        yield opened


def in_mode(mode, function):
    if mode == "eager":
        return function
    return tf.function(function, autograph=False, jit_compile=mode == "xla" or None)


def evaluate(mode, program):
    """Returns what `program()` does, with lists for its tensors."""
    if mode == "session":
        with session() as opened:
            fetches = program()
            opened.run(tf.compat.v1.global_variables_initializer())
            results = opened.run(fetches)
    else:
        results = in_mode(mode, program)()
        results = tf.nest.map_structure(lambda tensor: tensor.numpy(), results)
    return tf.nest.map_structure(lambda array: array.tolist(), results)
