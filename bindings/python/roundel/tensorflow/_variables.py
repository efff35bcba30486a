"""Reads, writes and broadcasts variables, eagerly or through a v1 session."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from roundel._process_sets import ProcessSet, global_process_set, id_of
from roundel._variables import EAGER, Access
from roundel.tensorflow import _kernels
from roundel.tensorflow._buckets import split_into_buckets
from roundel.tensorflow._call import Call
from roundel.tensorflow._library import no_autograph


def session_access(session: Any) -> Access:
    """Reads and writes without adding ops to the graph."""

    def write(variable: Any, value: Any) -> None:
        session.run(variable.initializer, {variable.initializer.inputs[1]: value})

    return Access(session.run, write, session.run)


def keras_access() -> Access:
    """Returns eager access, or access through the v1 session that Keras 2 may be running on."""
    if tf.compat.v1.executing_eagerly_outside_functions():
        return EAGER
    return session_access(tf.compat.v1.keras.backend.get_session())


@no_autograph
def broadcast_variables(
    variables: Iterable[Any],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
    inplace: bool = False,
    timeout: float | None = None,
) -> Any:
    """Assigns the root's values to `variables`. In a graph, returns the op that does so.

    It needs little memory beyond the variables themselves, with or without `inplace`.
    """
    if inplace:
        return tf.group(broadcast_(variables, root_rank, None, process_set, timeout))
    return tf.group(_broadcast(_as_list(variables), root_rank, None, process_set, timeout))


@no_autograph
def broadcast_(
    variables: Iterable[Any],
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    timeout: float | None = None,
) -> list[Any]:
    """Assigns the root's values to `variables`, and returns those values."""
    variables = _as_list(variables)
    if len({_is_reference(variable) for variable in variables}) > 1:
        raise ValueError("an in-place broadcast takes resource or reference variables, not both")
    return _broadcast(variables, root_rank, name, process_set, timeout)


def broadcast_global_variables(root_rank: int, process_set: ProcessSet = global_process_set) -> Any:
    """Returns an op that assigns the root's values to the default graph's global variables."""
    if tf.executing_eagerly():
        raise RuntimeError("eager mode has no global variables; use broadcast_variables")
    return broadcast_variables(tf.compat.v1.global_variables(), root_rank, process_set)


class BroadcastGlobalVariablesHook(tf.compat.v1.train.SessionRunHook):
    """Runs `broadcast_global_variables` after a session initialises or restores the variables."""

    def __init__(
        self, root_rank: int, device: str = "", process_set: ProcessSet = global_process_set
    ) -> None:
        self.root_rank = root_rank
        self.device = device
        self.process_set = process_set
        self.bcast_op: Any = None

    def begin(self) -> None:
        if self.bcast_op is None or self.bcast_op.graph is not tf.compat.v1.get_default_graph():
            self.bcast_op = broadcast_global_variables(self.root_rank, self.process_set)

    def after_create_session(self, session: Any, coord: Any) -> None:
        session.run(self.bcast_op)


def _as_list(variables: Iterable[Any]) -> list[Any]:
    if hasattr(variables, "dtype"):
        raise TypeError("variables must be a list of variables, not one")
    variables = list(variables)
    for variable in variables:
        if not hasattr(variable, "assign"):
            raise TypeError(f"expected a variable, not {type(variable).__name__}")
    return variables


def _is_reference(variable: Any) -> bool:
    dtype = tf.as_dtype(variable.dtype)
    return bool(dtype != dtype.base_dtype)


def _broadcast(
    variables: list[Any], root: int, name: str | None, members: ProcessSet, timeout: float | None
) -> list[Any]:
    results: list[Any] = []
    previous: list[Any] = []
    for bucket in split_into_buckets(range(len(variables)), variables):
        part = f"{bucket[0]}-{bucket[-1]}"
        call = Call(id_of(members), name and f"{name}.{part}", False, timeout, f"variables.{part}")
        # Send one bucket at a time, to bound the extra memory.
        with tf.control_dependencies(previous):
            values = _kernels.broadcast(call, [variables[index] for index in bucket], root)
        previous = list(map(_assign_one, [variables[index] for index in bucket], values))
        results += previous
    return results


def _assign_one(variable: Any, value: Any) -> Any:
    result = variable.assign(value)  # Early releases of Keras 3 return None.
    return value if result is None else tf.convert_to_tensor(result)
