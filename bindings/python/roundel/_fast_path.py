"""Native fast paths for the functions that a program may call thousands of times per step."""

from __future__ import annotations

import copyreg
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from roundel import _native

_Function = TypeVar("_Function", bound=Callable[..., Any])


def with_fast_path(
    function: _Function, framework: _native.Framework | None = None, collective: int | None = None
) -> _Function:
    """Wraps `function` so that common calls skip Python and go straight to the runtime.

    `function` is `synchronize` if `collective` is None, and otherwise an in-place allreduce or
    broadcast. `native/fast_path.cc` relies on the order of their parameters.
    """
    names = tuple(inspect.signature(function).parameters)
    defaults = function.__defaults__ or ()
    wrapper = _native.fast_path(function, framework, collective, names, defaults)
    copyreg.pickle(type(wrapper), _reduce)
    return cast(_Function, functools.update_wrapper(wrapper, function))


def _reduce(wrapper: Any) -> Any:
    function = wrapper.__wrapped__
    return function.__reduce__() if inspect.ismethod(function) else function.__name__
