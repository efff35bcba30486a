"""The adapter for NumPy arrays, which also carry pickled objects for every framework."""

from __future__ import annotations

import functools
import importlib
from typing import Any

import numpy as np
import numpy.typing as npt
from typing_extensions import TypeAlias

from roundel import _native
from roundel._adapter import Adapter
from roundel._compression import CastingCompressor, NoneCompressor
from roundel._native import DTYPE_NAMES

Array: TypeAlias = npt.NDArray[Any]


@functools.cache
def _code_of(dtype: np.dtype[Any]) -> int:
    if dtype.name not in DTYPE_NAMES or not dtype.isnative:
        raise ValueError(f"dtype {dtype} is not supported; these are: {', '.join(DTYPE_NAMES)}")
    return DTYPE_NAMES.index(dtype.name)


@functools.cache
def _dtype_of(code: int) -> np.dtype[Any]:
    if DTYPE_NAMES[code].startswith(("bfloat", "float8")):
        importlib.import_module("ml_dtypes")  # Registers the dtype's name with NumPy.
    return np.dtype(DTYPE_NAMES[code])


class NumpyAdapter(Adapter[Array]):
    def to_input(self, value: object) -> Array:
        if isinstance(value, (np.ndarray, np.generic)):
            return np.asarray(value)
        raise TypeError(f"expected a NumPy array, not {type(value).__name__}")

    def view(self, tensor: object, to_be_overwritten: bool) -> _native.View:
        if not isinstance(tensor, np.ndarray):
            raise TypeError(f"expected a NumPy array, not {type(tensor).__name__}")
        if to_be_overwritten and not tensor.flags.writeable:
            raise ValueError("cannot write to an array that is read-only")
        code = _code_of(tensor.dtype)
        return (_native.address(tensor), code, tensor.shape, tensor.strides)

    def empty_like(self, tensor: Array, rows: int | None = None) -> Array:
        return np.empty_like(tensor, shape=None if rows is None else (rows, *tensor.shape[1:]))

    def from_values(self, values: Any, dtype: str) -> Array:
        return np.array(values, dtype=dtype)

    def from_block(self, buffer: Any, dtype: int, shape: tuple[int, ...]) -> Array:
        return np.ndarray(shape, _dtype_of(dtype), buffer)


class _FP16Compressor(CastingCompressor):
    _DTYPE = np.float16

    @staticmethod
    def _is_floating(tensor: Any) -> bool:
        return isinstance(tensor, np.ndarray) and tensor.dtype.kind == "f"


class Compression:
    """The built-in values of the `compression` argument."""

    none = NoneCompressor
    fp16 = _FP16Compressor
