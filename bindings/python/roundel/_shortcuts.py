"""Native stand-ins for the functions that a program may call thousands of times a step."""

import copyreg
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from roundel import _native

_Function = TypeVar("_Function", bound=Callable[..., Any])


def with_shortcut(
    function: _Function, framework: "_native.Framework | None" = None, collective: int | None = None
) -> _Function:
    """For `synchronize`, or else for an in-place form of the allreduce or broadcast given.

    `native/shortcut.cc` relies on the order of their parameters.
    """
    names = tuple(inspect.signature(function).parameters)
    defaults = function.__defaults__ or ()
    shortcut = _native.shortcut(function, framework, collective, names, defaults)
    copyreg.pickle(type(shortcut), _reduce)
    return cast(_Function, functools.update_wrapper(shortcut, function))


def _reduce(shortcut: Any) -> Any:
    function = shortcut.__wrapped__
    return function.__reduce__() if inspect.ismethod(function) else function.__name__
