"""Waits for asynchronous operations, and for other ranks."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable
from typing import Any

from roundel import _job, _native
from roundel._fast_path import with_fast_path
from roundel._native import BARRIER
from roundel._numpy_adapter import NumpyAdapter
from roundel._process_sets import ProcessSet, global_process_set, id_of
from roundel.common.exceptions import CollectiveTimeoutError, MismatchError

_ANY_FRAMEWORK = _native.framework(NumpyAdapter())
streams_to_wait_for: set[Any] = set()
"""The CUDA streams that have replayed collectives since the last barrier."""


def barrier(process_set: ProcessSet = global_process_set, timeout: float | None = None) -> None:
    """Blocks until all members have called it."""
    if streams_to_wait_for:
        timeout = _wait_for_replays(timeout)
    _native.run(_ANY_FRAMEWORK, BARRIER, None, id_of(process_set), (), None, None, timeout)
    if streams_to_wait_for:
        raise CollectiveTimeoutError("barrier: this rank's GPU has not finished its CUDA graphs")


def _wait_for_replays(timeout: float | None) -> float | None:
    """Returns what is left of the timeout."""
    end = time.monotonic() + (math.inf if timeout is None else timeout)
    while True:
        streams_to_wait_for.difference_update(
            [each for each in streams_to_wait_for if each.query()]
        )
        if not streams_to_wait_for or time.monotonic() >= end:
            return timeout and max(end - time.monotonic(), 0)
        _native.check_job()
        time.sleep(0.0005)


def join(
    device: int = -1, process_set: ProcessSet = global_process_set, timeout: float | None = None
) -> int:
    """Lets the other ranks' collectives proceed without this rank, until all ranks have joined.

    Call it when this rank runs out of data. It returns the rank that joined last.
    """
    last = _native.join(id_of(process_set), timeout)
    _job.epoch += 1
    return last


def poll(handle: int) -> bool:
    """Returns whether the operation has finished, so that `synchronize` would not block."""
    return _native.poll(handle)


@with_fast_path
def synchronize(handle: int, timeout: float | None = None) -> Any:
    """Waits for an operation and returns its result, or None for a used or unknown handle."""
    return _native.wait(handle, timeout)


def synchronize_all(handles: Iterable[int], timeout: float | None = None) -> list[Any]:
    """Waits for every handle even if one fails, so that nothing writes after this raises."""
    first_error: BaseException | None = None
    results = []
    for handle in handles:
        try:
            results.append(synchronize(handle, timeout))
        except BaseException as error:  # noqa: BLE001 - raised below.
            if first_error is None or not isinstance(error, Exception):
                first_error = error
            # After a mismatch, peers still submit the rest. After other errors they may not.
            if not isinstance(error, MismatchError):
                timeout = 0
    if first_error is not None:
        raise first_error
    return results
