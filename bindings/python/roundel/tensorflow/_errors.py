"""Makes the functions that bypass the kernels raise the same `tf.errors` as the kernels do."""

import functools
from collections.abc import Callable
from typing import TypeVar

import tensorflow as tf
from typing_extensions import ParamSpec

from roundel import _errors
from roundel.common import exceptions
from roundel.tensorflow._library import no_autograph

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
            if not _errors.is_from_runtime(error):
                raise
            raise tf.errors.InvalidArgumentError(None, None, str(error)) from error
        except exceptions.HorovodInternalError as error:
            tf_class = next(_CLASSES[base] for base in _CLASSES if isinstance(error, base))
            raise tf_class(None, None, str(error)) from error

    return no_autograph(translated)
