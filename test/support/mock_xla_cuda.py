"""Makes a rank's CPU stand in for the GPU of JAX or TensorFlow, with the mocks of CUDA and NCCL.

Compiled programs reach the custom calls that Roundel registers for CUDA, through
test/ops/cuda/xla_on_mocks.cc.
"""

import ctypes
import functools
from pathlib import Path
from unittest import mock

_REGISTRY = "3xla24CustomCallTargetRegistry"
_STRING = "RKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"


@functools.cache
def gpu():
    library = ctypes.CDLL("libxla_on_mocks.so")
    library.find_cuda_target.restype = ctypes.c_void_p
    return library


@functools.cache
def install_for_jax(ordinal):
    """Call it before roundel.jax is imported. Eager calls take the first device for the GPU."""
    import jax

    register = mock.Mock()
    with mock.patch.multiple(jax.ffi, register_ffi_target=register, pycapsule=lambda same: same):
        from roundel.jax import _gpu, _library
    calls = register.call_args_list
    handlers = dict(each.args for each in calls if each.kwargs["platform"] == "CUDA")
    gpu().open_gpu(ordinal)
    gpu().set_jax_handlers(handlers[_library.TARGET], handlers[_library.REDUCER_TARGET])
    jax.ffi.register_ffi_target(_library.TARGET, jax.ffi.pycapsule(gpu().jax_collective))
    jax.ffi.register_ffi_target(_library.REDUCER_TARGET, jax.ffi.pycapsule(gpu().jax_reducer))

    real_view = _gpu.GpuAdapter.view
    lent = []  # The mock cannot tell when an array is freed, so none is.

    def view(adapter, array, to_be_overwritten):
        address, *layout, _ = real_view(adapter, array, to_be_overwritten)
        lent.append(array)
        if array.size:
            gpu().register_memory(ctypes.c_void_p(address), ctypes.c_size_t(array.nbytes))
        return address, *layout, ordinal

    _gpu.GpuAdapter.view = view
    _gpu.is_on_gpu = lambda array: array.device.id == 0


@functools.cache
def install_for_tensorflow(ordinal):
    import tensorflow as tf

    from roundel.tensorflow import _stablehlo

    xla = ctypes.CDLL(Path(tf.__file__).with_name("libtensorflow_cc.so.2"))
    get_registry = xla[f"_ZN{_REGISTRY}6GlobalEv"]
    get_registry.restype = ctypes.c_void_p
    registry = ctypes.c_void_p(get_registry())
    add, find = (
        xla[f"_ZN{_REGISTRY}8RegisterE{_STRING}PvS8_"],
        xla[f"_ZNK{_REGISTRY}6LookupE{_STRING}S8_"],
    )
    gpu().open_gpu(ordinal)
    gpu().register_tensorflow_target(registry, add, b"on_mocks")
    real_call = _stablehlo.custom_call

    def custom_call(target, config, operands, likes):
        counts = [
            gpu().find_cuda_target(registry, find, target.encode()),
            len(operands),
            len(likes),
        ]
        sizes = [tf.size(each, tf.int64) * each.dtype.size for each in (*operands, *likes)]
        words = tf.concat([tf.constant(counts, tf.int64), tf.stack(sizes)], 0)
        return real_call("on_mocks", config, [words, *operands], likes)

    _stablehlo.custom_call = custom_call
