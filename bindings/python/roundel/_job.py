"""Joining, leaving, aborting and resetting the job."""

from __future__ import annotations

import atexit
import operator
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

from roundel import _membership, _mpi4py, _native, _process_sets, _rendezvous
from roundel._process_sets import ProcessSet

epoch = 0
"""Increases when per-step state becomes stale: at init, after a join, and on undoing an abort."""
generation = 0
"""Increases when plans become invalid: at init, and on undoing an abort."""

shutdown_callbacks: list[Callable[[], None]] = []

_is_used_by_program = False
_is_used_by_backend = False
"""The program and torch.distributed share one job. The rank leaves it when both are done."""
_has_all_ranks = True
"""False if torch.distributed has made the job of only one group's ranks."""


def init(
    comm: Any = None,
    process_sets: Iterable[ProcessSet | Sequence[int]] | Literal["dynamic"] | None = None,
) -> None:
    """Joins the job, and returns once all ranks have joined.

    Call it before any other function that communicates. Calling it again does nothing. A process
    that no launcher has started becomes a job of one rank.

    Args:
        comm: Makes a job of only some of the launcher's ranks: a list of ranks, or an mpi4py
            communicator. They are renumbered in that order. The default is all ranks.
        process_sets: Process sets to register, which get the ids 1, 2, and so on. All ranks must
            give the same list. Sets can always be added later, so `"dynamic"` has no effect.

    Raises:
        ValueError: An argument or a setting in the environment is invalid.
        PeerError: Another rank did not join before the start timeout.
    """
    global _is_used_by_program
    if isinstance(process_sets, str):
        if process_sets.lower() != "dynamic":
            raise ValueError(f'process_sets must be a list or "dynamic", not {process_sets!r}')
        process_sets = None
    sets = [_process_sets.as_process_set(ranks) for ranks in process_sets or ()]
    if sets and not (_is_used_by_program or _is_used_by_backend) and _native.is_initialized():
        _leave()  # A call that was refused for a repeated set has left the job running.
    if not _native.is_initialized():
        _join(comm, sets)
    else:
        _native.init((), (), _main_thread())  # Raises in the child of a fork.
        if _is_used_by_backend and not _is_used_by_program:
            _attach_to_backend_job(comm, sets)
    _is_used_by_program = True


def _attach_to_backend_job(comm: Any, sets: list[ProcessSet]) -> None:
    if not _has_all_ranks:
        raise ValueError("call init() before creating a group of only some ranks with Roundel")
    if sets and _membership.is_elastic():
        raise ValueError(
            "in an elastic job, give init() its process sets before init_process_group"
        )
    if _members_of(comm) not in ((), tuple(_process_sets.global_process_set.ranks)):
        raise ValueError("comm must have all ranks, since torch.distributed has begun the job")
    _process_sets.add_all_or_none(sets)


def _main_thread() -> int:
    return threading.main_thread().ident or 0


def _join(comm: Any, sets: list[ProcessSet]) -> None:
    members = _members_of(comm)
    _mpi4py.warn_if_singleton()

    def init_runtime(sets: list[ProcessSet]) -> None:
        distinct = _process_sets.prepare_for_init(sets, comm)
        _rendezvous.configure_for_torchrun()
        _native.init(tuple(tuple(each.ranks) for each in distinct), members, _main_thread())
        _begin_generation()
        _process_sets.after_init(distinct, sets)

    if not _membership.is_elastic():
        init_runtime(sets)
    elif members:
        raise ValueError("an elastic job cannot be given a comm, since its ranks change")
    else:
        _membership.rendezvous.join(init_runtime, sets)


def _members_of(comm: Any) -> tuple[int, ...]:
    if _mpi4py.is_communicator(comm):
        return tuple(_mpi4py.world_ranks(comm))
    try:
        return () if comm is None else tuple(map(operator.index, comm))
    except TypeError:
        raise ValueError(f"comm must be a list of ranks or a communicator, not {comm!r}") from None


def shutdown() -> None:
    """Leaves the job. Pending operations that need this rank fail on the other ranks.

    It runs automatically at exit, and `init` may be called again afterwards. If `torch.distributed`
    has a group in the job, the rank stays in the job until that group is destroyed.

    Rank 0's process serves the store and the other ranks' process sets until they have left, and
    waits for that when it exits. If it exits with an error, the job ends instead.
    """
    global _is_used_by_program
    _is_used_by_program = False
    if _is_used_by_backend:
        _process_sets.after_shutdown()
    else:
        _leave()


def leave_epoch() -> None:
    """Leaves an elastic job that this process will join again, whoever uses it."""
    _leave()


def init_for_backend(has_all_ranks: bool) -> None:
    global _is_used_by_backend, _has_all_ranks
    _has_all_ranks = has_all_ranks
    if not _native.is_initialized():
        _join(None, [])
    _is_used_by_backend = True


def shutdown_for_backend(should_wait: Callable[[], bool]) -> None:
    """If the callback returns True, rank 0 returns only once the other ranks have left."""
    global _is_used_by_backend
    _is_used_by_backend = False
    if not _is_used_by_program:
        retire = False
        try:
            retire = should_wait()
        finally:
            _leave(retire)


def _leave(retire: bool = False) -> None:
    try:
        _native.shutdown(retire)
    finally:
        if not _native.is_initialized():
            _process_sets.after_shutdown()
            for callback in shutdown_callbacks:
                callback()


def abort(reason: object) -> None:
    """Makes all pending and later collectives on all ranks raise `AbortedError`, until `reset`.

    Any rank may call it, from any thread. It does not wait for the other ranks.

    Args:
        reason: Converted with `str`, and included in the error's message on every rank.
    """
    _native.abort(str(reason).encode(errors="backslashreplace").decode().replace("\0", " "))


def reset(timeout: float | None = None) -> None:
    """Undoes an abort, and makes calls pair up again after a timeout. All ranks must call it.

    Raises:
        CollectiveTimeoutError: Some ranks did not call `reset` in time.
    """
    if _native.reset(timeout):
        _begin_generation()


def _begin_generation() -> None:
    global epoch, generation
    epoch, generation = epoch + 1, generation + 1


# Registered at import, so that it runs after the program's exit handlers, which may communicate.
atexit.register(_leave)
