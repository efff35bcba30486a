"""Wraps one custom call in a StableHLO module, and that in a TensorFlow op."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from roundel._compat import zip_strict

_CALL_MODULE_VERSION = 8  # The newest that TensorFlow 2.15 takes.
_STATUS_RETURNING_UNIFIED = 3  # The calling convention that `xla_targets.cc` has.

_ELEMENT_TYPES = {
    tf.bool: "i1",
    tf.int8: "i8",
    tf.int16: "i16",
    tf.int32: "i32",
    tf.int64: "i64",
    tf.uint8: "ui8",
    tf.uint16: "ui16",
    tf.uint32: "ui32",
    tf.uint64: "ui64",
    tf.float16: "f16",
    tf.bfloat16: "bf16",
    tf.float32: "f32",
    tf.float64: "f64",
    tf.complex64: "complex<f32>",
    tf.complex128: "complex<f64>",
}
_SHAPE = "tensor<1xi32>"


def custom_call(
    target: str, config: str, operands: Sequence[Any], likes: Sequence[Any]
) -> list[Any]:
    """Returns one result with the shape and dtype of each of `likes`.

    The call gets every tensor flattened, which costs nothing and leaves XLA no choice of layout.
    """
    flat = [tf.reshape(tensor, [-1]) for tensor in (*operands, *likes)]
    types = [f"tensor<?x{_element_type(tensor.dtype)}>" for tensor in flat]
    results = xla.call_module(
        flat,
        version=_CALL_MODULE_VERSION,
        module=_module(target, config, types[: len(operands)], types[len(operands) :]),
        Tout=[like.dtype for like in likes],
        Sout=[[None]] * len(likes),
        platforms=["CPU"],
        disabled_checks=[xla.call_module_disable_check_platform()],
    )
    return [_shaped(result, like) for result, like in zip_strict(results, likes)]


def _element_type(dtype: Any) -> str:
    if dtype not in _ELEMENT_TYPES:
        raise TypeError(f"a collective takes no tensor of type {dtype.name}")
    return _ELEMENT_TYPES[dtype]


def _shaped(flat: Any, like: Any) -> Any:
    result = tf.reshape(flat, tf.shape(like, tf.int64))
    result.set_shape(like.shape)
    return result


def _module(target: str, config: str, operands: list[str], results: list[str]) -> str:
    """The function takes the operands, and then a tensor with the size of each result.

    Before XLA compiles it, TensorFlow fills in the sizes and drops the call's shape operands.
    """
    parameters = [f"%in{i}: {each}" for i, each in enumerate(operands)]
    parameters += [f"%like{i}: {each}" for i, each in enumerate(results)]
    shapes = "".join(
        f"""
        %size{i} = "stablehlo.get_dimension_size"(%like{i}) {{dimension = 0 : i64}}
            : ({each}) -> tensor<i32>
        %shape{i} = "stablehlo.reshape"(%size{i}) : (tensor<i32>) -> {_SHAPE}"""
        for i, each in enumerate(results)
    )
    count, result_types = len(results), ", ".join(results)
    arguments = [f"%in{i}" for i in range(len(operands))] + [f"%shape{i}" for i in range(count)]
    shape_indices = list(range(len(operands), len(arguments)))
    escaped = "".join(f"\\{byte:02X}" for byte in config.encode())
    return f"""
    module @roundel attributes {{jax.uses_shape_polymorphism = true}} {{
      func.func public @main({", ".join(parameters)}) -> ({result_types}) {{{shapes}
        %out:{count} = "stablehlo.custom_call"({", ".join(arguments)}) {{
          call_target_name = "{target}",
          backend_config = "{escaped}",
          api_version = {_STATUS_RETURNING_UNIFIED} : i32,
          has_side_effect = true,
          indices_of_shape_operands = dense<{shape_indices}> : tensor<{count}xi64>
        }} : ({", ".join(operands + [_SHAPE] * count)}) -> ({result_types})
        return {", ".join(f"%out#{i}" for i in range(count))} : {result_types}
      }}
    }}"""
