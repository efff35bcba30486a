"""Joining, leaving, aborting and resetting the job."""

import atexit
import operator
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

from roundel import _membership, _mpi4py, _native, _process_sets, _torchrun
from roundel._process_sets import ProcessSet

epoch = 0
"""Changes when ranks begin afresh: at an init, after a join, and at a reset after an abort."""

after_leaving: list[Callable[[], None]] = []

_is_used_by_program = False
_is_used_by_backend = False
"""The program and torch.distributed share one job, which the last of them to finish leaves."""


def init(
    comm: Any = None,
    process_sets: Iterable[ProcessSet | Sequence[int]] | Literal["dynamic"] | None = None,
) -> None:
    """Joins the job, and returns once all ranks have. Calling it again does nothing.

    `comm` makes a job of only some of the launcher's ranks: a list of them, or an mpi4py
    communicator. `process_sets` must be the same on all ranks; they get the ids 1, 2, and so on.
    Sets can always be added later, so "dynamic" changes nothing.
    """
    global _is_used_by_program
    if isinstance(process_sets, str):
        if process_sets.lower() != "dynamic":
            raise ValueError(f'process_sets must be a list or "dynamic", not {process_sets!r}')
        process_sets = None
    sets = [_process_sets.as_process_set(ranks) for ranks in process_sets or ()]
    if not _native.is_initialized():
        _enter(comm, sets)
    else:
        _native.init((), (), _main_thread())  # Which raises in the child of a fork.
        if _is_used_by_backend and not _is_used_by_program:
            _share(comm, sets)
    _is_used_by_program = True


def _share(comm: Any, sets: list[ProcessSet]) -> None:
    if _members_of(comm) not in ((), tuple(_process_sets.global_process_set.ranks)):
        raise ValueError("comm must have all ranks, since torch.distributed has begun the job")
    for each in sets:
        _process_sets.add_process_set(each)


def _main_thread() -> int:
    return threading.main_thread().ident or 0


def _enter(comm: Any, sets: list[ProcessSet]) -> None:
    members = _members_of(comm)
    _mpi4py.warn_if_apart()

    def meet(sets: list[ProcessSet]) -> None:
        distinct = _process_sets.prepare_for_init(sets, comm)
        _torchrun.arrange_meeting()
        _native.init(tuple(tuple(each.ranks) for each in distinct), members, _main_thread())
        begin_epoch()
        _process_sets.after_init(distinct, sets)

    if not _membership.is_elastic():
        meet(sets)
    elif members:
        raise ValueError("an elastic job cannot be given a comm, since its ranks change")
    else:
        _membership.entrance.enter(meet, sets)


def _members_of(comm: Any) -> tuple[int, ...]:
    if _mpi4py.is_communicator(comm):
        return tuple(_mpi4py.world_ranks(comm))
    try:
        return () if comm is None else tuple(map(operator.index, comm))
    except TypeError:
        raise ValueError(f"comm must be a list of ranks or a communicator, not {comm!r}") from None


def shutdown() -> None:
    """Leaves the job, which fails the operations that need this rank. Runs at exit by itself.

    While torch.distributed has a group in the job, the rank stays until that is destroyed.
    """
    global _is_used_by_program
    _is_used_by_program = False
    if _is_used_by_backend:
        _process_sets.after_shutdown()
    else:
        _leave()


def init_for_backend() -> None:
    global _is_used_by_backend
    if not _native.is_initialized():
        _enter(None, [])
    _is_used_by_backend = True


def shutdown_for_backend(may_others_go_on: Callable[[], bool]) -> None:
    global _is_used_by_backend
    _is_used_by_backend = False
    if not _is_used_by_program:
        retire = False
        try:
            retire = may_others_go_on()
        finally:
            _leave(retire)


def _leave(retire: bool = False) -> None:
    try:
        _native.shutdown(retire)
    finally:
        if not _native.is_initialized():
            _process_sets.after_shutdown()
            for callback in after_leaving:
                callback()


def abort(reason: object) -> None:
    """Makes all pending and later collectives on all ranks raise `AbortedError`, until `reset`."""
    _native.abort(str(reason).encode(errors="backslashreplace").decode().replace("\0", " "))


def reset(timeout: float | None = None) -> None:
    """Undoes an abort, and has calls pair afresh after a timeout. All ranks must call it."""
    if _native.reset(timeout):
        begin_epoch()


def begin_epoch() -> None:
    global epoch
    epoch += 1


# Registered this early so that it runs after the program's own handlers, which may communicate.
atexit.register(_leave)
