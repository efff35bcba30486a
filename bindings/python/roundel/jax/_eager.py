"""Runs collectives outside `jit`, on NumPy views of the arrays, without compiling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from roundel import _native
from roundel._collectives import Collectives
from roundel._numpy_adapter import Array, NumpyAdapter
from roundel._store import Store
from roundel.jax._call import Call
from roundel.jax._order import in_program_order

_ALIGNMENT = 64  # JAX uses memory with this alignment in place, and copies other memory.


class _Adapter(NumpyAdapter):
    def to_input(self, value: Any) -> Array:
        if isinstance(value, jax.core.Tracer):
            raise TypeError("this call cannot be traced; make it outside jit, grad and vmap")
        if isinstance(value, jax.Array):
            device, *others = value.devices()
            if others or device.platform != "cpu":
                raise ValueError(
                    f"roundel.jax takes arrays on one CPU device, not on {value.devices()}; "
                    'use jax.device_put(array, jax.devices("cpu")[0])'
                )
        return np.asarray(value)

    def empty_like(self, tensor: Array, rows: int | None = None) -> Array:
        shape = tensor.shape if rows is None else (rows, *tensor.shape[1:])
        memory = np.empty(math.prod(shape) * tensor.itemsize + _ALIGNMENT, np.uint8)
        return np.ndarray(shape, tensor.dtype, memory.data, -memory.ctypes.data % _ALIGNMENT)


class _StoreAdapter(_Adapter):
    def from_block(self, buffer: Any, dtype: int, shape: tuple[int, ...]) -> Any:
        return jax.device_put(super().from_block(buffer, dtype, shape))


class _Runner(Collectives[Array]):
    def run(self, call: Call, arrays: Sequence[Any], details: Any) -> list[Any]:
        inputs = list(map(self._adapter.to_input, arrays))
        if call.collective == _native.RECV:  # The runtime receives in place.
            inputs = list(map(self._adapter.empty_like, inputs))
        request = (call.collective, call.name, call.process_set, details)
        outputs = self._run(request, inputs, call.timeout)
        if call.collective == _native.SEND:
            return []
        # The extra None is for an alltoall's received splits, which have no matching input.
        devices = [*map(_committed_device, arrays), None]
        return list(map(jax.device_put, outputs, devices))


def _committed_device(array: Any) -> Any:
    return array.device if getattr(array, "committed", False) else None


run = in_program_order(_Runner(_Adapter()).run)
store = Store(_StoreAdapter())
