"""Compressors, which shrink a tensor before a reduction and restore it afterwards."""

from typing import Any

import jax.numpy as jnp

from roundel import _native
from roundel._compression import CastingCompressor, Compressor, NoneCompressor

__all__ = ["BF16Compressor", "Compression", "Compressor", "FP16Compressor", "NoneCompressor"]


class _Casting(CastingCompressor):
    @staticmethod
    def _is_floating(tensor: Any) -> bool:
        return bool(jnp.issubdtype(tensor.dtype, jnp.floating))


class FP16Compressor(_Casting):
    """Sends floating-point arrays as float16."""

    _DTYPE, _CODE = jnp.float16, _native.FLOAT16


class BF16Compressor(_Casting):
    """Sends floating-point arrays as bfloat16, with float32's range but less precision."""

    _DTYPE, _CODE = jnp.bfloat16, _native.BFLOAT16


class Compression:
    """The built-in values of the `compression` argument."""

    none = NoneCompressor
    fp16 = FP16Compressor
    bf16 = BF16Compressor
