"""Commits and the recovery loop, which carry training from one elastic epoch to the next."""

import enum
import functools
import itertools
import warnings
from collections.abc import Callable
from typing import Protocol, TypeVar

from roundel import _info, _job, _membership
from roundel._native import Max
from roundel._objects import arrays
from roundel._waiting import barrier
from roundel.common.exceptions import (
    CollectiveTimeoutError,
    DeadlockError,
    HorovodInternalError,
    HostsUpdatedInterrupt,
    MismatchError,
    PeerError,
)

Result = TypeVar("Result")

_PROGRAM_ERRORS = (MismatchError, DeadlockError)
"""These errors mean that the ranks' programs differ, so they would recur after a recovery."""
_MAX_ERROR_LENGTH = 2000


class Recoverable(Protocol):
    def save(self) -> None: ...
    def restore(self) -> None: ...
    def sync(self) -> None: ...
    def on_reset(self) -> None: ...


class _Change(enum.IntEnum):
    NONE = 0
    REMOVALS = 1
    ARRIVALS = 2


_commits = 0
"""The number of commits that this process has completed in this epoch."""


def commit(state: Recoverable) -> None:
    """Saves the state, and raises `HostsUpdatedInterrupt` if the workers are about to change."""
    global _commits
    if not _membership.is_elastic():
        state.save()
        return
    _check_gpu_results()
    state.save()
    # This allreduce returns only after all ranks have saved, so any survivor has the commit.
    change = _agree_on_change()
    _commits += 1
    if change:
        raise change


def check_for_change() -> None:
    if _membership.is_elastic() and (change := _agree_on_change()):
        _check_gpu_results()
        raise change


def _check_gpu_results() -> None:
    """Surfaces any failed GPU reduction, which leaves garbage and raises only at a later call."""
    barrier()


def _agree_on_change() -> HostsUpdatedInterrupt | None:
    own = _Change.NONE
    if message := _membership.poll("change"):
        own = _Change.ARRIVALS if message["has_arrivals"] else _Change.REMOVALS
    change = _max_over_ranks(own, "elastic commit")
    return HostsUpdatedInterrupt(skip_sync=change == _Change.REMOVALS) if change else None


def run_with_recovery(
    train: Callable[[], Result], state: Recoverable, is_recoverable: Callable[[Exception], bool]
) -> Result:
    """Calls `train` until it returns on all ranks, and recovers when the workers change or fail."""
    if not _membership.is_elastic():
        if _info.rank() == 0 and _info.size() > 1:
            _warn_not_elastic()
        state.sync()
        state.save()
        return train()

    # The program may have changed the state since creating it, for example by loading a checkpoint.
    state.save()
    last_error: Exception | None = None
    for attempt in itertools.count():
        try:
            _start_epoch(state, last_error, is_reset=attempt > 0)
            result = train()
            if _all_have_finished():
                break
            last_error = None
        except BaseException as error:
            if not isinstance(error, Exception) or not (_can_retry(error) or is_recoverable(error)):
                is_bug = isinstance(error, _PROGRAM_ERRORS)
                _membership.report("raised", is_bug=is_bug, commits=_commits)
                raise
            # The traceback's frames would keep a step's tensors alive.
            last_error = error.with_traceback(None)
        _rejoin(state, last_error)
    return result


def _start_epoch(state: Recoverable, last_error: Exception | None, *, is_reset: bool) -> None:
    if is_reset:
        state.on_reset()
    # The ranks must agree on syncing, because a commit can interrupt one rank and fail on another.
    may_skip = isinstance(last_error, HostsUpdatedInterrupt) and last_error.skip_sync
    try:
        must_sync = _max_over_ranks(not may_skip, "elastic start")
    except DeadlockError as error:
        if not is_reset:
            raise
        # A new worker communicated before its elastic function. The old workers can recover.
        raise HorovodInternalError(*error.args) from error
    if must_sync:
        state.sync()
        state.save()
    _membership.report("running")


def _all_have_finished() -> bool:
    """Waits for all ranks, so that another can write the model if rank 0 is lost while doing so.

    The launcher decides, because a barrier can succeed on one rank and fail on another.
    """
    _check_gpu_results()
    _membership.report("finished")
    return bool(_membership.wait_for("done", "again")["kind"] == "done")


def _rejoin(state: Recoverable, last_error: Exception | None) -> None:
    global _commits
    is_planned = isinstance(last_error, HostsUpdatedInterrupt)
    fault = None if is_planned else last_error
    # Report before the shutdown, which makes the other ranks blame this one.
    _membership.report(
        "leaving",
        error=f"{type(fault).__name__}: {fault}"[:_MAX_ERROR_LENGTH] if fault else "",
        suspects=_suspects(fault) if fault else [],
        commits=_commits,
    )
    _commits = 0
    _job.shutdown()
    try:
        _membership.rendezvous.rejoin()
    finally:
        # Restore even if the job has failed, so that the program can save its last commit.
        if not is_planned:
            state.restore()


def _can_retry(error: Exception) -> bool:
    is_fault = isinstance(error, HorovodInternalError | HostsUpdatedInterrupt)
    return is_fault and not isinstance(error, (*_PROGRAM_ERRORS, ValueError))


def _suspects(error: Exception) -> list[int]:
    if isinstance(error, HorovodInternalError):
        return error.ranks if isinstance(error, PeerError | CollectiveTimeoutError) else []
    # A framework's error names no rank. If one is lost, any collective fails and names it.
    try:
        arrays.allreduce(0, name="elastic inquiry", timeout=0)
    except HorovodInternalError as cause:
        return cause.ranks if isinstance(cause, PeerError) else []
    return []


def _max_over_ranks(value: int, name: str) -> int:
    return int(arrays.allreduce(int(value), name=name, op=Max))


@functools.cache
def _warn_not_elastic() -> None:
    warnings.warn(
        "this job is not elastic, so it ends if it loses a rank. To have it recover, start it with "
        "roundelrun and --min-np or --host-discovery-script",
        RuntimeWarning,
        stacklevel=4,
    )
