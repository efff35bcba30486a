"""Keeps eager calls from overtaking compiled collectives, which JAX dispatches asynchronously."""

from __future__ import annotations

import atexit
import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax
from typing_extensions import ParamSpec

from roundel import _job
from roundel.common.exceptions import HorovodInternalError
from roundel.jax._internals import wait_for_programs
from roundel.jax._library import to_roundel_error

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


@contextlib.contextmanager
def synchronized() -> Iterator[None]:
    """A `with` block that waits for this thread's compiled collectives, and raises their errors.

    Outside such a block, a failure shows as a `JaxRuntimeError` wherever the result is read. It
    also fails later compiled collectives, until a block or an eager call has raised its error.
    """
    try:
        yield
        wait_for_programs()
    except jax.errors.JaxRuntimeError as error:
        translated = to_roundel_error(error)
        _wait_and_clear_failure()
        if translated is None:
            raise
        raise translated from None
    except HorovodInternalError:
        # The cause, such as a lost rank, may have failed compiled programs too. Raise it only once.
        _wait_and_clear_failure()
        raise


def in_program_order(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Makes `function` wait for earlier compiled collectives, and raise if one has failed."""

    @functools.wraps(function)
    def ordered(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        with synchronized():
            wait_for_programs()
            return function(*arguments, **keywords)

    return ordered


def _wait_and_clear_failure() -> None:
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        wait_for_programs()


def reset(timeout: float | None = None) -> None:
    """Clears an abort, or realigns the ranks' calls after a timeout. All ranks must call it."""
    _wait_and_clear_failure()
    _job.reset(timeout)


def shutdown() -> None:
    """Leaves the job after this thread's compiled collectives finish. It also runs at exit."""
    try:
        _wait_and_clear_failure()
    finally:
        _job.shutdown()


@atexit.register
def _before_exit() -> None:
    """Runs before the exit handlers of JAX and the job, because they were registered earlier."""
    # After an uncaught exception, such as KeyboardInterrupt, do not wait for the other ranks.
    if hasattr(sys, "last_value") and not hasattr(sys, "ps1"):
        _job.shutdown()
        _wait_and_clear_failure()
    else:
        with synchronized():
            pass
