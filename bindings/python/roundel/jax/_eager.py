"""Runs collectives outside `jit`, on the arrays' own memory, without compiling them."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from roundel import _native
from roundel._collectives import Collectives
from roundel._numpy_adapter import Array, NumpyAdapter
from roundel._store import Store
from roundel.jax import _gpu
from roundel.jax._call import Call
from roundel.jax._order import in_program_order

_ALIGNMENT = 64  # JAX uses memory with this alignment in place, and copies other memory.


def _checked(value: Any) -> Any:
    if isinstance(value, jax.core.Tracer):
        raise TypeError("this call cannot be traced; make it outside jit, grad and vmap")
    if isinstance(value, jax.Array):
        device, *others = value.devices()
        if others or device.platform not in ("cpu", "gpu"):
            raise ValueError(
                f"roundel.jax takes arrays on one CPU or GPU, not on {value.devices()}; "
                "move the array with jax.device_put"
            )
    return value


class _Adapter(NumpyAdapter):
    def to_input(self, value: Any) -> Array:
        return np.asarray(value)

    def empty_like(self, tensor: Array, rows: int | None = None) -> Array:
        shape = tensor.shape if rows is None else (rows, *tensor.shape[1:])
        memory = np.empty(math.prod(shape) * tensor.itemsize + _ALIGNMENT, np.uint8)
        return np.ndarray(shape, tensor.dtype, memory.data, -memory.ctypes.data % _ALIGNMENT)


class _StoreAdapter(_Adapter):
    def to_input(self, value: Any) -> Array:
        return np.asarray(_checked(value))

    def from_block(self, buffer: Any, dtype: int, shape: tuple[int, ...]) -> Any:
        return jax.device_put(super().from_block(buffer, dtype, shape))


class _Runner(Collectives[Any]):
    def run(
        self, call: Call, arrays: Sequence[Any], details: Any, timeout: float | None
    ) -> list[Any]:
        inputs = list(map(self._adapter.to_input, arrays))
        if call.collective == _native.RECV:  # The runtime receives in place.
            inputs = list(map(self._adapter.empty_like, inputs))
        request = (call.collective, call.name, call.process_set, details)
        outputs = self._run(request, inputs, timeout)
        if call.collective == _native.SEND:
            return []
        # The extra None is for an alltoall's received splits, which have no matching input.
        devices = [*map(_committed_device, arrays), None]
        return list(map(jax.device_put, outputs, devices))


def _committed_device(array: Any) -> Any:
    return array.device if getattr(array, "committed", False) else None


@functools.cache
def _runner_on(gpu: Any) -> _Runner:
    return _Runner(_Adapter() if gpu is None else _gpu.GpuAdapter(gpu))


def _gpu_of(arrays: Sequence[Any]) -> Any:
    """Returns the call's GPU, or None. As under `jit`, the committed arrays decide."""
    placed = [each for each in map(_checked, arrays) if isinstance(each, jax.Array)]
    deciding = [each for each in placed if each.committed] or placed[:1]
    if not any(map(_gpu.is_on_gpu, deciding)):
        return None
    if len(devices := {each.device for each in deciding}) > 1:
        raise ValueError(f"the arrays of one call must be on the same device, not on {devices}")
    return deciding[0].device


@in_program_order
def run(call: Call, arrays: Sequence[Any], details: Any) -> list[Any]:
    gpu, timeout = _gpu_of(arrays), call.timeout
    if gpu is not None and timeout is None:
        timeout = math.inf  # Only a call with a timeout waits for the GPU.
    return _runner_on(gpu).run(call, arrays, details, timeout)


store = Store(_StoreAdapter())
