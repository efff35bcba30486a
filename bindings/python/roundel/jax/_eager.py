"""Collectives outside `jit`. They go through NumPy's view of the arrays, and compile nothing."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from roundel import _codes
from roundel._collectives import Collectives
from roundel._numpy_adapter import Array, NumpyAdapter
from roundel._store import Store
from roundel.jax._call import Call
from roundel.jax._order import in_turn

_ALIGNMENT = 64
"""JAX adopts memory that is aligned so, and copies any other."""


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
        if call.collective == _codes.RECV:  # Which works in place.
            inputs = list(map(self._adapter.empty_like, inputs))
        outputs = self._run(
            call.collective, inputs, call.name, call.process_set, details, call.timeout
        )
        if call.collective == _codes.SEND:
            return []
        # The received splits of an alltoall come last, and follow no input.
        devices = [*map(_chosen_device, arrays), None]
        return list(map(jax.device_put, outputs, devices))


def _chosen_device(array: Any) -> Any:
    return array.device if getattr(array, "committed", False) else None


run = in_turn(_Runner(_Adapter()).run)
store = Store(_StoreAdapter())
