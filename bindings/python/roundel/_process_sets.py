"""Process sets, the subsets of ranks that take part in an operation, and their registry."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from roundel import _info, _mpi4py, _native
from roundel._errors import UnregisteredSetError


class ProcessSet:
    """A subset of the job's ranks. Register it with `init` or `add_process_set` before use.

    Args:
        ranks_or_comm: The ranks, or an mpi4py communicator whose ranks `init` looks up.
    """

    def __init__(self, ranks_or_comm: Iterable[int] | Any) -> None:
        self.mpi_comm: Any = ranks_or_comm if _mpi4py.is_communicator(ranks_or_comm) else None
        try:
            self.ranks = sorted(map(operator.index, ranks_or_comm if self.mpi_comm is None else ()))
        except TypeError:
            raise TypeError(f"a process set takes a list of ranks, not {ranks_or_comm!r}") from None
        self.process_set_id: int | None = None

    def size(self) -> int | None:
        """Returns the number of members, or None if the set is not registered."""
        return None if self.process_set_id is None else len(self.ranks)

    def rank(self) -> int | None:
        """Returns this member's index in the set, or None if the set is not registered."""
        if self.process_set_id is None:
            return None
        if not self.included():
            raise ValueError(f"rank {_info.rank()} is not in {self}")
        return self.ranks.index(_info.rank())

    def included(self) -> bool:
        """Returns whether this process is a member."""
        return _info.rank() in self.ranks

    def __repr__(self) -> str:
        return (
            f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks}, "
            f"mpi_comm={self.mpi_comm})"
        )

    def __deepcopy__(self, memo: object) -> ProcessSet:
        """A set stands for something in the job, which a copy of a model must go on sharing."""
        return self

    def __reduce_ex__(self, protocol: Any) -> str | tuple[Any, ...]:
        if self is global_process_set:
            return "global_process_set"  # It means all ranks of the job that loads it.
        state = vars(self)
        if state is not vars(global_process_set):
            is_member = self.process_set_id is not None and own_rank in self.ranks
            state = state | {"process_set_id": None, "_is_from_member": is_member}
        return ProcessSet, ((),), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Earlier releases pickled every set with the id that it had in its job.
        if state["process_set_id"] == 0:
            self.__dict__ = vars(global_process_set)
        else:
            vars(self).update({"_is_from_member": state["process_set_id"] is not None} | state)
            self.__class__ = LoadedSet


class LoadedSet(ProcessSet):
    """A set from a pickle or a file. It stands for the registered set that has the same ranks."""

    _is_from_member = False

    @property
    def process_set_id(self) -> int | None:
        return next((key for key, each in _registered.items() if each.ranks == self.ranks), None)

    @process_set_id.setter
    def process_set_id(self, _: int | None) -> None:
        """The registry decides."""


global_process_set = ProcessSet([])
"""The set of all ranks, and the default of every `process_set` argument."""
global_process_set.process_set_id = 0

own_rank = 0
"""`rank()`, as a variable that `torch.compile` can read and guard on."""
_registered: dict[int, ProcessSet] = {0: global_process_set}
_left_over: dict[tuple[int, ...], int] = {}
"""Ids, by ranks, of the sets from before a shutdown, while torch.distributed keeps the job."""


def id_of(process_set: ProcessSet) -> int:
    """Returns the runtime's id for the set. Raises if the set is not registered."""
    if process_set is global_process_set:
        return 0
    if not isinstance(process_set, ProcessSet):
        raise TypeError(f"process_set must be a ProcessSet, not {process_set!r}")
    if not _is_registered(process_set) or process_set.process_set_id is None:
        raise UnregisteredSetError(
            f"{process_set} is not registered; pass it to init() or add_process_set()"
        )
    return process_set.process_set_id


def with_id(process_set_id: int) -> ProcessSet:
    """Undoes `id_of`."""
    return _registered[process_set_id]


def check_non_member(process_set: ProcessSet, user: str) -> None:
    """Call it before working alone for not being a member, which a loaded set may say wrongly."""
    if not isinstance(process_set, LoadedSet):
        return
    id_of(process_set)
    if process_set._is_from_member:
        warnings.warn(
            f"{user} was saved by a member of {process_set}. Rank {own_rank} is not a member, so "
            "it works alone. Assign this rank's own set to its process_set",
            RuntimeWarning,
            stacklevel=2,
        )


def _is_registered(process_set: ProcessSet) -> bool:
    set_id = process_set.process_set_id
    known = None if set_id is None else _registered.get(set_id)
    return known is not None and known.ranks == process_set.ranks


def as_process_set(ranks: ProcessSet | Iterable[int]) -> ProcessSet:
    return ranks if isinstance(ranks, ProcessSet) else ProcessSet(ranks)


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Registers a set or list of ranks, and returns the set. Non-members must call this too."""
    process_set = as_process_set(process_set)
    if process_set.mpi_comm is not None:
        raise NotImplementedError("a set that is based on a communicator must be given to init()")
    set_id = _left_over.pop(tuple(process_set.ranks), None)
    if set_id is None:
        set_id = _native.add_process_set(tuple(process_set.ranks))
    _register(process_set, set_id)
    return process_set


def add_all_or_none(sets: Iterable[ProcessSet]) -> None:
    added = []
    try:
        for each in sets:
            added.append(add_process_set(each))
    except (ValueError, NotImplementedError):
        for each in added:
            remove_process_set(each)
        raise


def remove_process_set(process_set: ProcessSet) -> bool:
    """Unregisters a set. All ranks must call this. Returns False if it is global or unknown."""
    set_id = as_process_set(process_set).process_set_id
    if not set_id or not _is_registered(process_set):
        return False
    _native.remove_process_set(set_id)
    _registered.pop(set_id).process_set_id = process_set.process_set_id = None
    return True


def _register(process_set: ProcessSet, set_id: int) -> None:
    process_set.process_set_id = set_id
    _registered[set_id] = process_set


def prepare_for_init(given: Sequence[ProcessSet], comm: Any) -> list[ProcessSet]:
    """Returns the sets to register. Ranks may pass different communicators, as after a split."""
    listed = [each for each in given if each.mpi_comm is None]
    if not _mpi4py.is_communicator(comm):
        if len(listed) < len(given):
            raise NotImplementedError("sets that are based on communicators need one as comm too")
        return listed
    own = [each for each in given if each.mpi_comm]
    for each in own:
        each.ranks = sorted(_mpi4py.ranks_within(each.mpi_comm, comm))
    known = [list(range(comm.size)), *(each.ranks for each in listed)]
    gathered = _mpi4py.gather_sets(comm, [each.ranks for each in own]) if given else []
    return [*(ProcessSet(ranks) for ranks in gathered if ranks not in known), *listed]


def after_init(registered: Iterable[ProcessSet], given: Iterable[ProcessSet]) -> None:
    global own_rank
    own_rank, global_process_set.ranks = _info.rank(), list(range(_info.size()))
    ids = {tuple(global_process_set.ranks): 0}
    duplicates = []
    for process_set in registered:
        if tuple(process_set.ranks) in ids:
            duplicates.append(tuple(process_set.ranks))
        else:
            _register(process_set, ids.setdefault(tuple(process_set.ranks), len(ids)))
    for process_set in (each for each in given if each.mpi_comm):
        process_set.process_set_id = set_id = ids[tuple(process_set.ranks)]
        if set_id != 0:
            _register(process_set, set_id)
    if duplicates:
        first = duplicates[0]
        raise ValueError(f"ranks {list(first)} are already process set {ids[first]}")


def after_shutdown() -> None:
    """Unregisters all sets. The runtime keeps them if torch.distributed is still using the job."""
    for set_id in _registered.keys() - {0}:
        process_set = _registered.pop(set_id)
        process_set.process_set_id = None
        _left_over[tuple(process_set.ranks)] = set_id
    if not _native.is_initialized():
        _left_over.clear()
