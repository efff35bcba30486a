"""Elastic training with TensorFlow."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import tensorflow as tf

from roundel._variables import EAGER, VariableState
from roundel.common import elastic
from roundel.common.elastic import ObjectState, State
from roundel.common.exceptions import HorovodInternalError
from roundel.tensorflow._accumulator import clear_accumulators
from roundel.tensorflow._variables import session_access

__all__ = ["ObjectState", "State", "TensorFlowKerasState", "TensorFlowState", "run"]

_Result = TypeVar("_Result")
_FAULTS = (tf.errors.UnknownError, tf.errors.DeadlineExceededError, tf.errors.AbortedError)
_ROUNDEL_NODE = re.compile(r"Roundel[A-Z]")
# XLA raises InternalError for every failed call, so the message names the usual class.
_COMPILED_FAULT = re.compile(f"Roundel's ({'|'.join(each.__name__ for each in _FAULTS)}): ")


def _is_recoverable(error: Exception) -> bool:
    if isinstance(error, tf.errors.InternalError):
        return bool(_COMPILED_FAULT.search(error.message))
    return isinstance(error, _FAULTS) and (
        isinstance(error.__cause__, HorovodInternalError) or bool(_ROUNDEL_NODE.search(str(error)))
    )


def run(func: Callable[..., _Result]) -> Callable[..., _Result]:
    """Decorates `func(state, ...)`, so that it is called again whenever the job's ranks change."""
    return elastic.run(func, is_recoverable=_is_recoverable)


class TensorFlowState(VariableState):
    """An `ObjectState` that also holds `variables`, by default the graph's global variables."""

    def __init__(
        self, variables: Iterable[Any] | None = None, session: Any = None, **kwargs: Any
    ) -> None:
        session = session or tf.compat.v1.get_default_session()
        if session is None and not tf.executing_eagerly():
            raise ValueError("in a graph, TensorFlowState needs a session")
        self.variables = list(tf.compat.v1.global_variables() if variables is None else variables)
        self.session = session
        access = EAGER if session is None else session_access(session)
        super().__init__(self.variables, access, kwargs)

    def reset(self) -> None:
        clear_accumulators(self._access)


def TensorFlowKerasState(  # noqa: N802 - Horovod's name.
    model: Any, optimizer: Any = None, backend: Any = None, **kwargs: Any
) -> Any:
    """Returns a `roundel.keras.elastic.KerasState`. `backend` is ignored."""
    from roundel.keras.elastic import KerasState  # Late, because it imports this package.

    return KerasState(model, optimizer, **kwargs)
