"""Translates the status codes of the C API into exceptions."""

from roundel import _native
from roundel.common import exceptions

_CLASSES: dict[int, type[exceptions.HorovodInternalError]] = {
    _native.MISMATCH: exceptions.MismatchError,
    _native.DEADLOCK: exceptions.DeadlockError,
    _native.TIMEOUT: exceptions.CollectiveTimeoutError,
    _native.ABORTED: exceptions.AbortedError,
    _native.PEER_LOST: exceptions.PeerError,
    _native.NOT_FINITE: exceptions.NotFiniteError,
}


def from_status(status: int, message: str, name: str, ranks: tuple[int, ...]) -> Exception:
    """Builds the exception for a status. The extension module looks this function up by name."""
    if status == _native.INVALID_ARGUMENT:
        error = ValueError(message)
        vars(error)["by_runtime"] = True
        return error
    error_class = _CLASSES.get(status, exceptions.HorovodInternalError)
    return error_class(message, name=name or None, ranks=ranks)


def is_from_runtime(error: Exception) -> bool:
    """Whether `error` is a ValueError that came from the runtime, and not from Python code."""
    return "by_runtime" in vars(error)


class UnregisteredSetError(ValueError, TypeError):
    """A ValueError like any bad argument, and a TypeError because Horovod programs catch that."""


class UnsupportedOpError(ValueError, exceptions.HorovodInternalError):
    """A ValueError like any bad argument, and also the class that Horovod raises."""
