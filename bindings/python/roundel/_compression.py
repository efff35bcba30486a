"""Changes to a tensor on its way through a reduction, to send fewer bytes."""

from typing import Any, ClassVar, Protocol


class Compressor(Protocol):
    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        """Returns what to send, and a context for `decompress`."""

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any: ...


class NoneCompressor(Compressor):
    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        return tensor, None

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return tensor


class CastingCompressor(Compressor):
    """Sends floating-point tensors as `_DTYPE`. A framework says how to tell and to cast them."""

    _DTYPE: ClassVar[Any]

    @staticmethod
    def _is_floating(tensor: Any) -> bool:
        raise NotImplementedError

    @staticmethod
    def _cast(tensor: Any, dtype: Any) -> Any:
        raise NotImplementedError

    @classmethod
    def compress(cls, tensor: Any) -> tuple[Any, Any]:
        if not cls._is_floating(tensor):
            return tensor, None
        return cls._cast(tensor, cls._DTYPE), tensor.dtype

    @classmethod
    def decompress(cls, tensor: Any, ctx: Any) -> Any:
        return tensor if ctx is None else cls._cast(tensor, ctx)
