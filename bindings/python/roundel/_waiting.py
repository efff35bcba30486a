"""Waiting, for operations and for other ranks."""

from collections.abc import Iterable
from typing import Any

from roundel import _job, _native
from roundel._codes import BARRIER
from roundel._numpy_adapter import NumpyAdapter
from roundel._process_sets import ProcessSet, global_process_set, id_of
from roundel._shortcuts import with_shortcut
from roundel.common.exceptions import MismatchError

_ANY_FRAMEWORK = _native.framework(NumpyAdapter())


def barrier(process_set: ProcessSet = global_process_set, timeout: float | None = None) -> None:
    """Returns once all members have called it."""
    _native.run(_ANY_FRAMEWORK, BARRIER, None, id_of(process_set), (), None, None, timeout)


def join(
    device: int = -1, process_set: ProcessSet = global_process_set, timeout: float | None = None
) -> int:
    """For a rank that has run out of data: lets the others go on without it until they all have.

    Returns the rank that joined last. `device` is ignored.
    """
    last = _native.join(id_of(process_set), timeout)
    _job.begin_epoch()
    return last


def poll(handle: int) -> bool:
    """Whether `synchronize` would return at once."""
    return _native.poll(handle)


@with_shortcut
def synchronize(handle: int, timeout: float | None = None) -> Any:
    """Waits for an operation and returns its result, once. Other handles give None."""
    return _native.wait(handle, timeout)


def synchronize_all(handles: Iterable[int], timeout: float | None = None) -> list[Any]:
    """Ends every operation even if one fails, so that none still writes once this has raised."""
    first_error: BaseException | None = None
    results = []
    for handle in handles:
        try:
            results.append(synchronize(handle, timeout))
        except BaseException as error:  # noqa: BLE001 - raised below.
            if first_error is None or not isinstance(error, Exception):
                first_error = error
            # After a mismatch the other ranks still submit the rest. Otherwise they may never.
            if not isinstance(error, MismatchError):
                timeout = 0
    if first_error is not None:
        raise first_error
    return results
