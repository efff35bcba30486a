"""Changes to an array on its way through a reduction, to send fewer bytes."""

from typing import Any

import jax.numpy as jnp

from roundel._compression import CastingCompressor, Compressor, NoneCompressor

__all__ = ["BF16Compressor", "Compression", "Compressor", "FP16Compressor", "NoneCompressor"]


class _Casting(CastingCompressor):
    @staticmethod
    def _is_floating(tensor: Any) -> bool:
        return bool(jnp.issubdtype(tensor.dtype, jnp.floating))

    @staticmethod
    def _cast(tensor: Any, dtype: Any) -> Any:
        return tensor.astype(dtype)


class FP16Compressor(_Casting):
    """Sends floating-point arrays as float16."""

    _DTYPE = jnp.float16


class BF16Compressor(_Casting):
    """Sends floating-point arrays as bfloat16, which has fewer digits but float32's range."""

    _DTYPE = jnp.bfloat16


class Compression:
    none = NoneCompressor
    fp16 = FP16Compressor
    bf16 = BF16Compressor
