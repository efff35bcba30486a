"""Lends the memory of arrays on a GPU to an eager collective.

JAX shows its streams only to compiled programs. So each array is waited for before the runtime
gets its address, and the caller must wait for the operation before JAX gets the results.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from roundel import _native
from roundel._adapter import Adapter
from roundel._native import DTYPE_NAMES


def is_on_gpu(array: Any) -> bool:
    return bool(array.device.platform == "gpu")


class _Stream(NamedTuple):
    device: Any
    cuda_stream: int = 0  # The default stream, on which XLA runs nothing.


class GpuAdapter(Adapter[Any]):
    """For the calls on one device."""

    def __init__(self, device: Any) -> None:
        self._stream = _Stream(device)

    def to_input(self, value: Any) -> Any:
        device = self._stream.device
        return value if getattr(value, "device", None) == device else jax.device_put(value, device)

    def view(self, tensor: Any, to_be_overwritten: bool) -> _native.View:
        tensor.block_until_ready()
        strides, step = [0] * tensor.ndim, tensor.dtype.itemsize
        for axis in reversed(tensor.format.layout.major_to_minor):
            strides[axis], step = step, step * tensor.shape[axis]
        code = DTYPE_NAMES.index(tensor.dtype.name)
        gpu = tensor.device.local_hardware_id
        return tensor.unsafe_buffer_pointer(), code, tensor.shape, tuple(strides), gpu

    def empty_like(self, tensor: Any, rows: int | None = None) -> Any:
        shape = tensor.shape if rows is None else (rows, *tensor.shape[1:])
        return self.empty_on(self._stream, DTYPE_NAMES.index(tensor.dtype.name), shape)

    def current_stream(self, gpu: int) -> _Stream:
        return self._stream

    def empty_on(self, stream: _Stream, dtype: int, shape: tuple[int, ...]) -> Any:
        # These settings belong to a thread, and this one may be the runtime's.
        with jax.enable_x64(), jax.disable_jit(False), jax.default_device(stream.device):
            return _zeros(shape, DTYPE_NAMES[dtype])

    def from_values(self, values: Any, dtype: str) -> Any:
        return jnp.asarray(values, jax.dtypes.canonicalize_dtype(dtype))

    def from_block(self, buffer: Any, dtype: int, shape: tuple[int, ...]) -> Any:
        raise NotImplementedError("a GPU's results come from empty_on")


@partial(jax.jit, static_argnums=(0, 1))
def _zeros(shape: tuple[int, ...], dtype: str) -> Any:
    """A program's result shares its memory with no other array, so the runtime may write to it."""
    return jnp.zeros(shape, dtype)
