"""The interface through which the shared code and the extension use a framework's tensors."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from roundel import _native

Tensor = TypeVar("Tensor")


class Adapter(ABC, Generic[Tensor]):
    plain_types: tuple[type, ...] = ()
    """Types that the extension may read through DLPack instead of `view`, unless `is_lazy`."""
    is_lazy: Callable[[Tensor], bool]
    """Whether a tensor's values differ from its memory, as in a lazily negated view."""

    # These two are on the hot path, so they are attributes, which can hold native functions.
    memory_of: Callable[[Tensor], object] = staticmethod(lambda tensor: tensor)
    """Returns an object that keeps the tensor's current storage alive."""
    overwritten: Callable[[tuple[Tensor, ...]], object] = staticmethod(lambda tensors: None)
    """Tells the framework that the runtime has written to these tensors."""

    @abstractmethod
    def to_input(self, value: object) -> Tensor:
        """Converts `value` to a tensor that `view` accepts, for an operation that only reads it."""

    @abstractmethod
    def view(self, tensor: object, to_be_overwritten: bool) -> _native.View:
        """Describes the memory. Raises TypeError for a non-tensor, ValueError if unsupported."""

    @abstractmethod
    def empty_like(self, tensor: Tensor, rows: int | None = None) -> Tensor: ...

    @abstractmethod
    def from_values(self, values: Any, dtype: str) -> Tensor:
        """Creates a tensor from a Python number or a tuple of numbers."""

    @abstractmethod
    def from_block(self, buffer: Any, dtype: int, shape: tuple[int, ...]) -> Tensor:
        """Wraps `buffer` in a tensor that keeps it alive."""

    def current_stream(self, gpu: int) -> Any:
        """Returns an object with a `cuda_stream` handle. Required if `view` accepts GPU tensors."""
        raise NotImplementedError

    def allocation_stream(self, gpu: int) -> Any:
        """Returns the stream on which the memory from `empty_on` becomes usable."""
        return self.current_stream(gpu)

    def empty_on(self, stream: Any, dtype: int, shape: tuple[int, ...]) -> Tensor:
        """Allocates a dense tensor for a stream from `current_stream`. Any thread may call this."""
        raise NotImplementedError

    def from_splits(self, rows: tuple[int, ...]) -> Tensor:
        return self.from_values(rows, "int32" if max(rows) < 2**31 else "int64")
