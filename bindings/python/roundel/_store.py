"""The job's key-value store."""

from __future__ import annotations

from typing import Any, Generic, NamedTuple

import numpy as np

from roundel import _native
from roundel._adapter import Adapter, Tensor


class _Packed(NamedTuple):
    value: _native.Value
    memory: object  # Keeps the memory that `value` points to alive.


def _checked_key(key: object) -> str:
    if not isinstance(key, str):
        raise TypeError(f"key must be a str, not {key!r}")
    return key


class Store(Generic[Tensor]):
    """A key-value store that all ranks share. Rank 0 serves it for as long as it is in the job.

    A value is an int, bytes, a str or a tensor. No call is collective. Each call is atomic, and its
    change is visible to all ranks when it returns. Any thread may call the store.
    """

    def __init__(self, adapter: Adapter[Tensor]) -> None:
        self._adapter = adapter

    def set(self, key: str, value: Any) -> None:
        """Stores `value` under `key`, replacing any earlier value."""
        packed = self._pack(value)
        _native.store_set(_checked_key(key), packed.value)

    def get(self, key: str, timeout: float | None = None) -> Any:
        """Waits until `key` has a value, and returns a copy of that value."""
        return self._unpack(*_native.store_get(_checked_key(key), timeout))

    def delete(self, key: str) -> bool:
        """Removes `key`, and returns whether it had a value."""
        return _native.store_delete(_checked_key(key))

    def add(self, key: str, delta: Any) -> Any:
        """Adds an int or a tensor to the value, and returns the sum. A missing key counts as 0."""
        packed = self._pack(delta)
        return self._unpack(*_native.store_add(_checked_key(key), packed.value))

    def compare_set(self, key: str, expected: Any, value: Any) -> bool:
        """Stores `value` if `key` holds exactly `expected`, and returns whether it did.

        An `expected` of None matches a missing key.
        """
        old = None if expected is None else self._pack(expected)
        new = self._pack(value)
        return _native.store_compare_set(_checked_key(key), old.value if old else None, new.value)

    def _pack(self, value: Any) -> _Packed:
        view: _native.View
        if isinstance(value, (str, bytes, bytearray)):
            is_text = isinstance(value, str)
            data = value.encode() if isinstance(value, str) else bytes(value)
            raw = np.frombuffer(data, np.uint8)
            view = (_native.address(raw), _native.UINT8, (len(raw),), (1,))
            return _Packed((_native.VALUE_TEXT if is_text else _native.VALUE_BYTES, view), raw)
        if isinstance(value, (int, np.integer)):
            if not -(2**63) <= int(value) < 2**63:
                raise ValueError(f"{value} does not fit in 64 bits")
            word = np.array(int(value), np.int64)
            view = (_native.address(word), _native.INT64, (), ())
            return _Packed((_native.VALUE_INTEGER, view), word)
        if not hasattr(value, "dtype"):
            kind = type(value).__name__
            raise TypeError(f"the store takes an int, bytes, a str or a tensor, not {kind}")
        tensor = self._adapter.to_input(value)
        view = self._adapter.view(tensor, to_be_overwritten=False)
        return _Packed((_native.VALUE_ARRAY, view), tensor)

    def _unpack(self, kind: int, block: _native.Block) -> Any:
        if kind == _native.VALUE_ARRAY:
            return self._adapter.from_block(*block)
        if kind == _native.VALUE_INTEGER:
            return memoryview(block[0]).cast("q")[0]
        return str(block[0], "utf-8") if kind == _native.VALUE_TEXT else bytes(block[0])
