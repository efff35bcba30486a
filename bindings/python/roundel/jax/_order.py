"""A jitted function returns before it has run. This keeps other calls from overtaking it."""

import atexit
import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

import jax

from roundel import _job
from roundel.common.exceptions import HorovodInternalError
from roundel.jax._internals import wait_for_programs
from roundel.jax._library import own_error

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


@contextlib.contextmanager
def synchronized() -> Iterator[None]:
    """A block that ends once this thread's compiled collectives have, with Roundel's own errors.

    Elsewhere, one that fails is a `JaxRuntimeError` wherever its result is read. It also fails the
    compiled collectives after it, until such a block or an eager call has raised its error.
    """
    try:
        yield
        wait_for_programs()
    except jax.errors.JaxRuntimeError as error:
        own = own_error(error)
        _wait_and_forget_failure()
        if own is None:
            raise
        raise own from None
    except HorovodInternalError:
        # What has failed an eager call, such as a lost rank, is not to be raised a second time.
        _wait_and_forget_failure()
        raise


def in_turn(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Has a function come after the compiled collectives so far, and raise if one has failed."""

    @functools.wraps(function)
    def waiting(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        with synchronized():
            wait_for_programs()
            return function(*arguments, **keywords)

    return waiting


def _wait_and_forget_failure() -> None:
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        wait_for_programs()


def reset(timeout: float | None = None) -> None:
    """Undoes an abort, and has calls pair afresh after a timeout. All ranks must call it."""
    _wait_and_forget_failure()
    _job.reset(timeout)


def shutdown() -> None:
    """Leaves the job once this thread's compiled collectives have ended. Runs at exit by itself."""
    try:
        _wait_and_forget_failure()
    finally:
        _job.shutdown()


@atexit.register
def _before_exit() -> None:
    """Comes before the exit handlers of JAX and of the job, which are older."""
    # A program that ends by an exception, such as Ctrl-C's, does not wait for the other ranks.
    if hasattr(sys, "last_value") and not hasattr(sys, "ps1"):
        _job.shutdown()
        _wait_and_forget_failure()
    else:
        with synchronized():
            pass
