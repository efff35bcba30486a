"""Compressors, which shrink a tensor before a reduction and restore it afterwards."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Protocol

from roundel import _native
from roundel._compat import zip_strict


class Compressor(Protocol):
    """The interface of the `compression` argument. Pass the class, not an instance."""

    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        """Returns the tensor to send, and a context for `decompress`."""

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        """Converts the reduced tensor back, given the context from `compress`."""


class NoneCompressor(Compressor):
    """Sends tensors unchanged."""

    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        return tensor, None

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return tensor


class CastingCompressor(Compressor):
    """Sends floating-point tensors as `_DTYPE`. Each framework supplies the test."""

    _DTYPE: ClassVar[Any]
    _CODE: ClassVar[int]  # The runtime's number for that dtype.

    @staticmethod
    def _is_floating(tensor: Any) -> bool:
        raise NotImplementedError

    @staticmethod
    def _cast(tensor: Any, dtype: Any) -> Any:
        return tensor.astype(dtype)

    @classmethod
    def compress(cls, tensor: Any) -> tuple[Any, Any]:
        if not cls._is_floating(tensor):
            return tensor, None
        return cls._cast(tensor, cls._DTYPE), tensor.dtype

    @classmethod
    def decompress(cls, tensor: Any, ctx: Any) -> Any:
        return tensor if ctx is None else cls._cast(tensor, ctx)


def split_compression(compression: type[Compressor]) -> tuple[int, type[Compressor]]:
    """Returns the dtype to which the reducer casts in host memory, and what is left to Python."""
    # A subclass may override the methods, so an inherited code does not count.
    if (code := getattr(compression, "__dict__", {}).get("_CODE")) is not None:
        return code, NoneCompressor
    return _native.NO_COMPRESSION, compression


def run_compressed(
    run: Callable[[list[Any]], Iterable[Any]], tensors: Iterable[Any], compression: type[Compressor]
) -> list[Any]:
    """Calls `run` on the compressed tensors, and decompresses its results."""
    packed = [compression.compress(tensor) for tensor in tensors]
    outputs = zip_strict(run([tensor for tensor, _ in packed]), packed)
    return [compression.decompress(output, context) for output, (_, context) in outputs]
