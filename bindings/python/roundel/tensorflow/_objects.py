"""Collectives on Python objects.

They call the runtime directly, so they need no session, add no nodes, and work after a graph has
been finalized.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from roundel import _objects, _replicas
from roundel._numpy_adapter import Array, NumpyAdapter
from roundel._process_sets import ProcessSet, global_process_set
from roundel._store import Store
from roundel.tensorflow._errors import with_tf_errors


@with_tf_errors
def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    timeout: float | None = None,
) -> Any:
    """Returns the picklable object that `root_rank` passed. Other ranks' `obj` is ignored."""
    return _objects.broadcast_object(obj, root_rank, name, process_set, timeout)


def broadcast_object_fn(
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    timeout: float | None = None,
) -> Callable[[Any], Any]:
    """Returns a function of one object that calls `broadcast_object` with these arguments."""
    return functools.partial(
        broadcast_object, root_rank=root_rank, name=name, process_set=process_set, timeout=timeout
    )


@with_tf_errors
def allgather_object(
    obj: Any,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    timeout: float | None = None,
) -> list[Any]:
    """Returns a list of all members' picklable objects in rank order, omitting joined ranks."""
    return _objects.allgather_object(obj, name, process_set, timeout)


broadcast_seed = with_tf_errors(_objects.broadcast_seed)
weighted_mean = with_tf_errors(_objects.weighted_mean)
check_replicas = with_tf_errors(_replicas.check_replicas)


class _EagerAdapter(NumpyAdapter):
    def to_input(self, value: object) -> Array:
        return np.asarray(value)

    def from_block(self, buffer: Any, dtype: int, shape: tuple[int, ...]) -> Any:
        with tf.init_scope():
            array = super().from_block(buffer, dtype, shape)
            return tf.constant(array) if tf.executing_eagerly() else array


store = Store(_EagerAdapter())
