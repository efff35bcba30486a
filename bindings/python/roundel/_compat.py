"""What Python 3.9 lacks. Types come from `typing_extensions`."""

import functools
import itertools
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    zip_strict = zip
elif sys.version_info >= (3, 10):
    zip_strict = functools.partial(zip, strict=True)
else:

    def zip_strict(*iterables: Iterable[Any]) -> Iterator[tuple[Any, ...]]:
        """`zip(*iterables, strict=True)`."""
        ended = object()
        for items in itertools.zip_longest(*iterables, fillvalue=ended):
            for item in items:  # `in` would compare tensors.
                if item is ended:
                    raise ValueError("zip() arguments differ in length")
            yield items
