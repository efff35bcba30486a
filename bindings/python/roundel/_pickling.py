"""Pickles objects for another process that runs the same program."""

import functools
import pickle
import sys
from typing import Any

import cloudpickle


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Refers to the main script's classes by name.

    cloudpickle would send a copy of such a class, whose instances equal none of the original's.
    """

    def reducer_override(self, value: Any) -> Any:
        is_class = isinstance(value, type)
        if is_class and value.__module__ == "__main__" and _in_main(value.__qualname__) is value:
            return self._reduce_class_in_main(value)
        return super().reducer_override(value)

    def _reduce_class_in_main(self, kind: Any) -> Any:
        return NotImplemented


class PicklerWithCopies(Pickler):
    """Adds that copy, for a process whose main script lacks the class."""

    def _reduce_class_in_main(self, kind: Any) -> Any:
        return _find_class, (kind.__qualname__, cloudpickle.dumps(kind))


def _find_class(name: str, copy: bytes) -> Any:
    found = _in_main(name)
    return found if isinstance(found, type) else pickle.loads(copy)


def _in_main(name: str) -> object:
    main: object = sys.modules["__main__"]
    return functools.reduce(lambda each, part: getattr(each, part, None), name.split("."), main)
