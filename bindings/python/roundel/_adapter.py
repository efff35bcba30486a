"""All that the shared code needs to know about a framework."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from roundel import _native

if TYPE_CHECKING:
    from roundel._native import View

Tensor = TypeVar("Tensor")


class Adapter(ABC, Generic[Tensor]):
    plain_types: tuple[type, ...] = ()
    """Types that the extension may read through DLPack instead of `view`, unless `is_lazy`."""
    is_lazy: Callable[[Tensor], bool]
    """Whether a tensor's values are not what its memory holds."""

    # These two are called all the time, so they are attributes that can be native functions.
    memory_of: Callable[[Tensor], object] = staticmethod(lambda tensor: tensor)
    """An object that keeps the tensor's present memory alive."""
    overwritten: Callable[[tuple[Tensor, ...]], object] = staticmethod(lambda tensors: None)
    """Tells the framework that tensors have changed behind its back."""

    @abstractmethod
    def to_input(self, value: object) -> Tensor:
        """`value` as a tensor that `view` takes, for an operation that only reads it."""

    @abstractmethod
    def view(self, tensor: object, to_be_overwritten: bool) -> View:
        """Raises a TypeError if it is no tensor, and a ValueError if the runtime cannot use it."""

    @abstractmethod
    def empty_like(self, tensor: Tensor, rows: int | None = None) -> Tensor: ...

    @abstractmethod
    def from_values(self, values: Any, dtype: str) -> Tensor:
        """A new tensor from a Python number or a tuple of them."""

    @abstractmethod
    def from_block(self, buffer: Any, dtype: int, shape: tuple[int, ...]) -> Tensor:
        """A tensor that owns `buffer`."""

    def current_stream(self, gpu: int) -> Any:
        """An object whose `cuda_stream` is the handle. Needed if `view` takes tensors on a GPU."""
        raise NotImplementedError

    def empty_on(self, stream: Any, dtype: int, shape: tuple[int, ...]) -> Tensor:
        """A dense tensor for use on what `current_stream` has given. Called from any thread."""
        raise NotImplementedError

    def from_splits(self, rows: tuple[int, ...]) -> Tensor:
        return self.from_values(rows, "int32" if max(rows) < 2**31 else "int64")


class Functions(Generic[Tensor]):
    """A binding makes one of these, and exports its methods as its functions."""

    def __init__(self, adapter: Adapter[Tensor]) -> None:
        self._adapter = adapter
        self._framework = _native.framework(adapter)

    def __reduce__(self) -> tuple[Any, ...]:
        """A function that is given to `roundel.run` takes along those that it has imported."""
        return type(self), (self._adapter,)
