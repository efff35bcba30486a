"""Compressors, which shrink a tensor before a reduction and restore it afterwards."""

from typing import Any

import torch

from roundel import _native
from roundel._compression import CastingCompressor, Compressor, NoneCompressor

__all__ = ["BF16Compressor", "Compression", "Compressor", "FP16Compressor", "NoneCompressor"]


class _Casting(CastingCompressor):
    @staticmethod
    def _is_floating(tensor: Any) -> bool:
        return isinstance(tensor, torch.Tensor) and tensor.is_floating_point()

    @staticmethod
    def _cast(tensor: Any, dtype: Any) -> Any:
        return tensor.to(dtype)


class FP16Compressor(_Casting):
    """Sends floating-point tensors as float16."""

    _DTYPE, _CODE = torch.float16, _native.FLOAT16


class BF16Compressor(_Casting):
    """Sends floating-point tensors as bfloat16, with float32's range but less precision."""

    _DTYPE, _CODE = torch.bfloat16, _native.BFLOAT16


class Compression:
    """The built-in values of the `compression` argument."""

    none = NoneCompressor
    fp16 = FP16Compressor
    bf16 = BF16Compressor
