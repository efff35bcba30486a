"""Loads the kernels into TensorFlow."""

import ctypes
import functools
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import tensorflow as tf

from roundel import _native
from roundel._versions import release_of

NEWEST = (2, 22)

Function = TypeVar("Function", bound=Callable[..., Any])


def no_autograph(function: Function) -> Function:
    """Stops AutoGraph from rewriting a function and everything that it calls."""
    wrapped: Function = tf.autograph.experimental.do_not_convert(function)
    return wrapped


def _is_tested(version: str) -> bool:
    release = release_of(version)
    if release > NEWEST:
        warnings.warn(
            f"Roundel {_native.version()} is untested on TensorFlow {version}. To be safe, each "
            "collective blocks a thread and they run in program order, which is slower",
            stacklevel=2,
        )
    return release <= NEWEST


# Whether two undocumented TensorFlow features are known to work in this version: asynchronous
# kernels, and exempting a stateful op from program order.
is_tested = _is_tested(tf.__version__)

_PATH = str(Path(_native.__file__).with_name("_lib") / "libroundel_tensorflow.so")
kernels = tf.load_op_library(_PATH)

_functions = ctypes.PyDLL(_PATH)
_functions.roundel_tensorflow_problem.restype = ctypes.c_char_p
if _problem := _functions.roundel_tensorflow_problem():
    raise ImportError(f"Roundel cannot use TensorFlow {tf.__version__}: {_problem.decode()}")

# Call after a CancelledError. Re-raises the signal handler's exception, if one caused it.
raise_interrupt = _functions.roundel_tensorflow_raise_interrupt


@functools.cache
def register_xla_targets() -> None:
    """Runs on first use, so that a TensorFlow that lacks what it needs can still run graphs."""
    _functions.roundel_tensorflow_register_xla_targets.restype = ctypes.c_char_p
    if problem := _functions.roundel_tensorflow_register_xla_targets():
        raise ValueError(
            f"Roundel cannot use XLA in TensorFlow {tf.__version__}: {problem.decode()}. "
            "Pass jit_compile=False to tf.function or Model.compile"
        )
