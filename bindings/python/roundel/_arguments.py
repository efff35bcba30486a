"""Validates and converts the arguments of the collectives."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Sequence
from typing import Any, Optional

from typing_extensions import TypeAlias

from roundel import _native
from roundel._adapter import Adapter, Tensor
from roundel._errors import UnsupportedOpError
from roundel._process_sets import ProcessSet

Reduction: TypeAlias = tuple[int, float, float]  # Op, prescale factor, postscale factor.
Call: TypeAlias = tuple[int, Optional[str], ProcessSet, Any]
"""The collective, name, process set and `details` for `_native.run`. A plain tuple is fastest."""

_NUMBER_DTYPES = {bool: "bool", int: "int64", float: "float64", complex: "complex128"}


def reduction(average: bool | None, op: int | None, prescale: float, postscale: float) -> Reduction:
    if average is None:
        return (_native.Average if op is None else op, prescale, postscale)
    if op is not None:
        raise ValueError("give op or its old spelling, average, but not both")
    if average not in (True, False):
        raise TypeError(f"average must be a bool, not {average!r}; pass name and op as keywords")
    if not isinstance(average, bool):
        warnings.warn(f"{average!r} is taken as average; an op must be passed as op=", stacklevel=3)
    return (_native.Average if average else _native.Sum, prescale, postscale)


def as_group(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    # A tensor is iterable too, and would silently turn into the group of its rows.
    if hasattr(tensors, "dtype"):
        raise TypeError("tensors must be a list of tensors, not one tensor")
    return tuple(tensors)


def as_splits(splits: Any) -> tuple[int, ...] | None:
    if splits is None:
        return None
    try:
        return tuple(map(operator.index, splits.tolist() if hasattr(splits, "tolist") else splits))
    except TypeError:
        raise ValueError(f"splits must be a list of integers, not {splits!r}") from None


def checked_name(name: object) -> str:
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name must be a str, not {name!r}")
    if name and "\0" in name:
        raise ValueError(f"name {name!r} has a null character")
    return name or ""


def number_as_tensor(adapter: Adapter[Tensor], number: Any, call: Call) -> Tensor | None:
    """Returns None if the value is not a Python number."""
    if (dtype := _NUMBER_DTYPES.get(type(number))) is None:
        return None
    collective, _, _, details = call
    if dtype == "int64":
        if collective == _native.ALLREDUCE and details[0] == _native.Average:
            dtype = "float64"  # Like Python's true division.
        elif not -(2**63) <= number < 2**63:
            raise ValueError(f"{number} does not fit in 64 bits; use broadcast_object")
    return adapter.from_values(number, dtype)


def make_outputs(
    adapter: Adapter[Tensor], call: Call, inputs: tuple[Tensor, ...]
) -> tuple[Tensor, ...] | None:
    """Allocates the outputs, or returns None if the runtime does so once it knows their sizes."""
    collective, _, process_set, details = call
    if collective in (_native.ALLREDUCE, _native.BROADCAST):
        return tuple(map(adapter.empty_like, inputs))
    if collective != _native.REDUCESCATTER:
        return None
    if details[0] not in (_native.Sum, _native.Average):
        raise UnsupportedOpError(f"reducescatter takes op Sum or Average, not {details[0]!r}")
    return tuple(
        adapter.empty_like(tensor, _scattered_rows(tensor, process_set)) for tensor in inputs
    )


def _scattered_rows(tensor: Any, process_set: ProcessSet) -> int | None:
    """Returns this rank's row count in a reducescatter, or None if the call will be rejected."""
    if not tensor.shape or not _native.is_initialized() or not process_set.included():
        return None
    each, remainder = divmod(len(tensor), len(process_set.ranks))
    return each + ((process_set.rank() or 0) < remainder)
