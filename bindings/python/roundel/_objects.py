"""Collectives on Python objects and numbers, which every framework shares.

An object is sent as its pickle's size, then its bytes. A rank that cannot pickle its object sends a
negative size and the error text, so that all ranks raise instead of waiting for it.
"""

from __future__ import annotations

import io
import math
import pickle
import warnings
from typing import Any, TypeVar

import numpy as np

from roundel import _info, _native
from roundel._collectives import Collectives
from roundel._numpy_adapter import Array, NumpyAdapter
from roundel._pickling import PicklerWithCopies
from roundel._process_sets import ProcessSet, global_process_set
from roundel.common.exceptions import HorovodInternalError

arrays = Collectives(NumpyAdapter())

Seed = TypeVar("Seed")


def _pickle(obj: object) -> tuple[Array, Array, Exception | None]:
    """Returns the signed size, the bytes, and the error if pickling failed."""
    file = io.BytesIO()
    failure = None
    try:
        PicklerWithCopies(file).dump(obj)
    except Exception as error:  # noqa: BLE001 - raised after the other ranks have been told.
        file, failure = io.BytesIO(repr(error).encode(errors="replace")), error
    payload = np.frombuffer(file.getbuffer(), np.uint8)
    size = np.array([-len(payload) if failure else len(payload)], np.int64)
    return size, payload, failure


def _unpickle(payload: Array, signed_size: int, sender: int, name: str) -> Any:
    if signed_size >= 0:
        return pickle.loads(payload.data)
    message = f'"{name}": rank {sender} cannot pickle its object: {payload.tobytes().decode()}'
    raise HorovodInternalError(message, name=name, ranks=[sender])


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    timeout: float | None = None,
) -> Any:
    """Returns the picklable object that `root_rank` passed. Other ranks' `obj` is ignored."""
    name = name or "broadcast_object"

    def broadcast(part: str, array: Array) -> Any:
        return arrays.broadcast_(array, root_rank, f"{name}.{part}", process_set, timeout)

    if _native.is_initialized() and _info.rank() == root_rank:
        own_size, payload, error = _pickle(obj)
        broadcast("size", own_size)
        broadcast("bytes", payload)
        if error:
            raise error
        return obj

    size = broadcast("size", np.empty(1, np.int64)).item()
    return _unpickle(broadcast("bytes", np.empty(abs(size), np.uint8)), size, root_rank, name)


def allgather_object(
    obj: Any,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    timeout: float | None = None,
) -> list[Any]:
    """Returns a list of all members' picklable objects in rank order, omitting joined ranks."""
    name = name or "allgather_object"
    own_size, payload, error = _pickle(obj)
    own = np.array([[_info.rank() if _native.is_initialized() else 0, *own_size]])
    sizes = arrays.allgather(own, f"{name}.size", process_set, timeout).tolist()
    payloads = arrays.allgather(payload, f"{name}.bytes", process_set, timeout)
    if error:
        raise error
    objects = []
    for sender, size in sizes:
        objects.append(_unpickle(payloads[: abs(size)], size, sender, name))
        payloads = payloads[abs(size) :]
    return objects


def broadcast_seed(
    seed: Seed,
    root_rank: int = 0,
    process_set: ProcessSet = global_process_set,
    timeout: float | None = None,
) -> Seed:
    """Returns the root's seed. Warns on a rank that passed a different seed, other than None."""
    root_seed: Seed = broadcast_object(seed, root_rank, "broadcast_seed", process_set, timeout)
    if seed is not None and not np.array_equal(np.asarray(seed), np.asarray(root_seed)):
        message = f"rank {_info.rank()} had seed {seed!r}, and now has rank {root_rank}'s"
        warnings.warn(f"{message}, {root_seed!r}", stacklevel=2)
    return root_seed


def weighted_mean(
    value: Any,
    weight: Any,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    timeout: float | None = None,
) -> Any:
    """Returns the weighted mean of the members' values, computed in float64.

    Args:
        value: A number, list or tensor, such as the mean over this rank's shard.
        weight: For example, the shard's size. A value with weight 0 is ignored, even if it is NaN.

    Returns:
        A float or a list. It is NaN if all weights are 0.
    """
    weight = float(weight)
    if not 0 <= weight < math.inf:
        raise ValueError(f"weight must be a finite number, 0 or more, not {weight}")
    values = np.array(value.tolist() if hasattr(value, "tolist") else value, np.float64)
    parts = [np.asarray(values * weight) if weight else np.zeros_like(values), np.array(weight)]
    total, count = arrays.grouped_allreduce(
        parts, name=name, op=_native.Sum, process_set=process_set, timeout=timeout
    )
    return (total / count if count else total * math.nan).tolist()
