"""Chooses the state with which all ranks begin an elastic epoch, and gives it to them."""

from __future__ import annotations

import dataclasses
import time
import warnings
from typing import NamedTuple

from roundel import _info
from roundel._commit import Commit, Progress, Recoverable, StateLostError
from roundel._commit_copies import CommitCopies
from roundel._objects import allgather_object
from roundel._waiting import barrier


class _Position(NamedTuple):
    progress: Progress
    steps: int | None
    is_reset: bool
    call: int


def resume(
    state: Recoverable, copies: CommitCopies | None, call: int, *, is_reset: bool, must_sync: bool
) -> dict[str, int]:
    """All ranks must call it. Returns what going back has cost, for the launcher.

    `call` counts this process's calls of elastic functions.
    """
    own = _Position(state._elastic_progress, state._elastic_steps, is_reset, call)
    positions = allgather_object(own, "elastic state")
    if copies and any(each.call != call for each in positions):
        raise StateLostError(
            "the new worker is in its first call of an elastic function, but the others are in a "
            "later one. With --respawn, do all training in one call"
        )
    latest = max(positions, key=lambda each: each.progress.number).progress
    commit = None
    if copies:
        copies.start_epoch()
    if latest.number < 0:
        commit = _read_checkpoint(state)
    elif copies and any(each.is_reset for each in positions):
        commit = copies.fetch_whole() or _replace_lost_commit(state, copies, latest.number)

    if commit:
        state._import_commit(commit)
    elif must_sync:
        state.sync()
        state.save()

    # A state that was synchronized is new, so it gets the next number.
    resumed = commit.progress if commit else latest._replace(number=latest.number + 1)
    steps = None if state._elastic_steps is None else resumed.steps or 0
    progress = Progress(resumed.number, steps, time.time())
    if copies:
        copies.add(dataclasses.replace(commit or state._export_commit(), progress=progress))
        copies.finish()
        barrier()
        copies.forget_all_but(progress.number)
    state._elastic_progress, state._elastic_steps = progress, steps
    return _cost(resumed if latest.number >= 0 else progress, positions)


def _read_checkpoint(state: Recoverable) -> Commit | None:
    return state._elastic_folder.read() if state._elastic_folder else None


def _replace_lost_commit(state: Recoverable, copies: CommitCopies, latest: int) -> Commit | None:
    """Returns None if rank 0's state must do for all ranks."""
    if copies.has_changed_size():
        if state._is_sharded():
            raise StateLostError(
                f"the state is sharded, so the job cannot go on with {_info.size()} ranks"
            )
    else:
        loss = f"ranks {copies.lost_ranks()} were lost together with the copies of their state"
        if commit := _read_checkpoint(state):
            _warn(f"{loss}, so the job goes back to commit {commit.progress.number} on the disk")
            # A new number, so that its parts cannot be mixed with those left in memory.
            return dataclasses.replace(commit, progress=commit.progress._replace(number=latest + 1))
        if state._is_sharded():
            raise StateLostError(f"{loss}, and write_commits_to has written no commit")
        _warn(f"{loss}, so the result will differ from that of a run without failures")
    if commit := copies.fetch_for_root():
        state._import_commit(commit)
    return None


def _cost(resumed: Progress, positions: list[_Position]) -> dict[str, int]:
    cost = {"milliseconds_lost": max(round(1000 * (time.time() - resumed.time)), 0)}
    if resumed.steps is not None:
        reached = max(each.steps or 0 for each in positions)
        cost["steps_redone"] = max(reached - resumed.steps, 0)
    return cost


def _warn(message: str) -> None:
    if _info.rank() == 0:
        warnings.warn(message, RuntimeWarning, stacklevel=1)
