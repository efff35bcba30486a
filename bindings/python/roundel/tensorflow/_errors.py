"""Gives the functions that need no kernel the same classes of errors as those that do."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import tensorflow as tf

from roundel import _errors
from roundel.common import exceptions
from roundel.tensorflow._library import untraced

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_CLASSES = {
    exceptions.CollectiveTimeoutError: tf.errors.DeadlineExceededError,
    exceptions.AbortedError: tf.errors.AbortedError,
    exceptions.PeerError: tf.errors.UnknownError,
    exceptions.HorovodInternalError: tf.errors.FailedPreconditionError,
}


def with_tf_errors(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    @functools.wraps(function)
    def translated(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        try:
            return function(*arguments, **keywords)
        except ValueError as error:
            if not _errors.is_refusal(error):
                raise
            raise tf.errors.InvalidArgumentError(None, None, str(error)) from error
        except exceptions.HorovodInternalError as error:
            theirs = next(_CLASSES[ours] for ours in _CLASSES if isinstance(error, ours))
            raise theirs(None, None, str(error)) from error

    return untraced(translated)
