"""Commits and the recovery loop, which carry training from one elastic epoch to the next."""

from __future__ import annotations

import enum
import functools
import itertools
import time
import warnings
from collections.abc import Callable
from typing import Protocol, TypeVar

from roundel import _info, _job, _membership
from roundel._commit import Progress, Recoverable, StateLostError
from roundel._commit_copies import CommitCopies
from roundel._native import Max
from roundel._objects import arrays
from roundel._resume import resume
from roundel._waiting import barrier
from roundel.common.exceptions import (
    AbortedError,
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


class Participant(Protocol):
    """Holds resources of the job outside the state, which each epoch must renew."""

    def enter_function(self) -> None: ...
    def cause_of(self, error: Exception) -> Exception | None:
        """Returns Roundel's error, if a framework has wrapped it in this one."""

    def after_leave(self) -> None: ...
    def after_join(self) -> None:
        """Must not communicate, because a new worker does not call it."""

    def connect(self) -> None:
        """All ranks call it together."""


class _Change(enum.IntEnum):
    NONE = 0
    REMOVALS = 1
    ARRIVALS = 2


participants: list[Participant] = []
training: list[Recoverable] = []
"""The states whose elastic function is running."""
_commits = 0
"""The number of commits that this process has completed in this epoch."""
_calls = 0
"""The number of times that this process has entered an elastic function."""
_copies: dict[int, CommitCopies] = {}
"""By the id of the state, while an elastic function runs under `--respawn`."""


def commit(state: Recoverable) -> None:
    """Saves the state, and raises `HostsUpdatedInterrupt` if the workers are about to change."""
    global _commits
    if not _membership.is_elastic():
        if state._elastic_folder:
            _check_gpu_results()
        _save(state)
        return
    if copies := _copies.get(id(state)):
        copies.finish()
    _check_gpu_results()
    if copies:  # That barrier has shown that all copies of the previous commit are whole.
        copies.forget_all_but(state._elastic_progress.number)
    _save(state)
    # This allreduce returns only after all ranks have saved, so any survivor has the commit.
    change = _agree_on_change()
    if copies:  # Last, or the allreduce would wait for the transfers.
        copies.add(state._export_commit())
    _commits += 1
    if change:
        if copies:
            copies.finish()
            barrier()
        raise change


def _save(state: Recoverable) -> None:
    state.save()
    # Commits before the elastic function are not counted, since that may yet read the disk.
    if (number := state._elastic_progress.number + 1) > 0:
        state._elastic_progress = Progress(number, state._elastic_steps, time.time())
        if state._elastic_folder:
            state._elastic_folder.advance(number, state._export_commit)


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
    training.append(state)
    try:
        if _membership.is_elastic():
            _enter_function(state)
            return _run_until_finished(train, state, is_recoverable)
        if _info.rank() == 0 and _info.size() > 1:
            _warn_not_elastic()
        return _run_without_recovery(train, state)
    finally:
        training.pop()
        _copies.pop(id(state), None)


def _run_without_recovery(train: Callable[[], Result], state: Recoverable) -> Result:
    if not state._elastic_folder:
        state.sync()
        state.save()
        return train()
    resume(state, None, _calls, is_reset=False, must_sync=True)
    result = train()
    state._elastic_folder.finish()
    return result


def _enter_function(state: Recoverable) -> None:
    global _calls
    _calls += 1
    # The program may have changed the state since creating it, for example by loading a checkpoint.
    state.save()
    if _membership.keeps_ranks():
        state._check_exportable()
        copies = _copies[id(state)] = CommitCopies(state._reduce_tensor)
        if state._elastic_progress.number >= 0:
            copies.keep(state._export_commit())
    elif state._is_sharded():
        raise ValueError("the state is sharded, so this elastic job needs roundelrun --respawn")
    for each in participants:
        each.enter_function()


def _run_until_finished(
    train: Callable[[], Result], state: Recoverable, is_recoverable: Callable[[Exception], bool]
) -> Result:
    last_error: Exception | None = None
    for attempt in itertools.count():
        try:
            _start_epoch(state, last_error, is_reset=attempt > 0)
            result = train()
            if _all_have_finished(state):
                break
            last_error = None
        except BaseException as raised:
            error = _unwrapped(raised)
            if not isinstance(error, Exception) or not (_can_retry(error) or is_recoverable(error)):
                is_bug = isinstance(error, (*_PROGRAM_ERRORS, StateLostError))
                _membership.report("raised", is_bug=is_bug, commits=_commits)
                raise
            # The traceback's frames would keep a step's tensors alive.
            last_error = error.with_traceback(None)
        _rejoin(state, last_error)
    return result


def _unwrapped(error: BaseException) -> BaseException:
    if isinstance(error, HorovodInternalError) or not isinstance(error, Exception):
        return error
    return next(filter(None, (each.cause_of(error) for each in participants)), error)


def _start_epoch(state: Recoverable, last_error: Exception | None, *, is_reset: bool) -> None:
    if is_reset:
        for each in participants:
            each.after_join()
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
    _membership.rendezvous.is_catching_up = False
    for each in participants:
        each.connect()
    copies = _copies.get(id(state))
    cost = resume(state, copies, _calls, is_reset=is_reset, must_sync=bool(must_sync or copies))
    _membership.report("running", **(cost if _info.rank() == 0 else {}))


def _all_have_finished(state: Recoverable) -> bool:
    """Waits for all ranks, so that another can write the model if rank 0 is lost while doing so.

    The launcher decides, because a barrier can succeed on one rank and fail on another.
    """
    if copies := _copies.get(id(state)):
        copies.finish()
    if state._elastic_folder:
        state._elastic_folder.finish()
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
    if copies := _copies.get(id(state)):
        copies.leave_epoch()
    _job.leave_epoch()
    if state._elastic_folder:
        state._elastic_folder.abandon()
    for each in participants:
        each.after_leave()
    if copies:  # If the GPU is stuck, this never returns, and the launcher replaces the worker.
        state._wait_for_gpu()
    try:
        _membership.rendezvous.rejoin()
    finally:
        # Restore even if the job has failed, so that the program can save its last commit.
        if not is_planned:
            state.restore()


def _can_retry(error: Exception) -> bool:
    is_fault = isinstance(error, (HorovodInternalError, HostsUpdatedInterrupt))
    return is_fault and not isinstance(error, (*_PROGRAM_ERRORS, ValueError))


def _suspects(error: Exception) -> list[int]:
    if isinstance(error, AbortedError) and _membership.keeps_ranks():
        return error.ranks  # For example, those whose GPU is stuck.
    if isinstance(error, HorovodInternalError):
        return error.ranks if isinstance(error, (PeerError, CollectiveTimeoutError)) else []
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
