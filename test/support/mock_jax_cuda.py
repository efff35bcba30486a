"""Makes a rank's CPU device of JAX stand in for a GPU, whose driver and NCCL are the mocks.

Compiled programs reach the handlers that Roundel registers for CUDA, through
test/ops/cuda/xla_on_mocks.cc. Eager calls treat the arrays' memory as the GPU's.
"""

import ctypes
import functools
from unittest import mock

import jax

_lent = []
"""The mock cannot tell when an array is freed, so none is."""


@functools.cache
def gpu():
    return ctypes.CDLL("libxla_on_mocks.so")


@functools.cache
def install(ordinal):
    """Call it before roundel.jax is imported."""
    with (
        mock.patch("jax.ffi.register_ffi_target") as register,
        mock.patch("jax.ffi.pycapsule", _unchanged),
    ):
        from roundel.jax import _gpu, _library
    calls = register.call_args_list
    handlers = dict(each.args for each in calls if each.kwargs["platform"] == "CUDA")
    gpu().start(ordinal, handlers[_library.TARGET], handlers[_library.REDUCER_TARGET])
    jax.ffi.register_ffi_target(_library.TARGET, jax.ffi.pycapsule(gpu().run_collective))
    jax.ffi.register_ffi_target(_library.REDUCER_TARGET, jax.ffi.pycapsule(gpu().run_reducer))

    real_view = _gpu.GpuAdapter.view

    def view(adapter, array, to_be_overwritten):
        address, *layout, _ = real_view(adapter, array, to_be_overwritten)
        _lent.append(array)
        if array.size:
            gpu().register_memory(ctypes.c_void_p(address), ctypes.c_size_t(array.nbytes))
        return address, *layout, ordinal

    _gpu.GpuAdapter.view = view
    _gpu.is_on_gpu = lambda array: array.device.id == 0


def _unchanged(handler):
    return handler
