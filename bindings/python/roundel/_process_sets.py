"""Process sets: which ranks take part in an operation."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

from roundel import _mpi4py, _native, _place
from roundel._errors import UnregisteredSetError


class ProcessSet:
    """Some ranks of the job. Register it with `init` or `add_process_set` before using it."""

    def __init__(self, ranks_or_comm: Iterable[int] | Any) -> None:
        """With an mpi4py communicator, the ranks are filled in by `init`."""
        self.mpi_comm: Any = ranks_or_comm if _mpi4py.is_communicator(ranks_or_comm) else None
        try:
            self.ranks = sorted(map(operator.index, ranks_or_comm if self.mpi_comm is None else ()))
        except TypeError:
            raise TypeError(f"a process set takes a list of ranks, not {ranks_or_comm!r}") from None
        self.process_set_id: int | None = None

    def size(self) -> int | None:
        """None if the set is not registered."""
        return None if self.process_set_id is None else len(self.ranks)

    def rank(self) -> int | None:
        """This process's index in the set; None if the set is not registered."""
        if self.process_set_id is None:
            return None
        if not self.included():
            raise ValueError(f"rank {_place.rank()} is not in {self}")
        return self.ranks.index(_place.rank())

    def included(self) -> bool:
        """Whether this process is a member."""
        return _place.rank() in self.ranks

    def __repr__(self) -> str:
        return (
            f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks}, "
            f"mpi_comm={self.mpi_comm})"
        )


global_process_set = ProcessSet([])
global_process_set.process_set_id = 0

_registered: dict[int, ProcessSet] = {0: global_process_set}
_pinned: dict[tuple[int, ...], int] = {}
"""The ids of sets that the runtime keeps for torch.distributed, whatever the program does."""


def id_of(process_set: ProcessSet) -> int:
    if process_set is global_process_set:
        return 0
    if not isinstance(process_set, ProcessSet):
        raise TypeError(f"process_set must be a ProcessSet, not {process_set!r}")
    if not _is_registered(process_set) or process_set.process_set_id is None:
        raise UnregisteredSetError(
            f"{process_set} is not registered; pass it to init() or add_process_set()"
        )
    return process_set.process_set_id


def _is_registered(process_set: ProcessSet) -> bool:
    """True for a copy too, but not for one whose id has since gone to other ranks."""
    known = (
        None if process_set.process_set_id is None else _registered.get(process_set.process_set_id)
    )
    return known is not None and known.ranks == process_set.ranks


def as_process_set(ranks: ProcessSet | Iterable[int]) -> ProcessSet:
    return ranks if isinstance(ranks, ProcessSet) else ProcessSet(ranks)


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Registers a set and returns it. Every rank of the job must call this, member or not."""
    process_set = as_process_set(process_set)
    if process_set.mpi_comm is not None:
        raise NotImplementedError("a set that is based on a communicator must be given to init()")
    set_id = _pinned.get(tuple(process_set.ranks))
    if set_id is None or set_id in _registered:
        set_id = _native.add_process_set(tuple(process_set.ranks))
    _register(process_set, set_id)
    return process_set


def remove_process_set(process_set: ProcessSet) -> bool:
    """Returns False for the global set or an unregistered one. Every rank must call this."""
    set_id = as_process_set(process_set).process_set_id
    if not set_id or not _is_registered(process_set):
        return False
    if set_id not in _pinned.values():
        _native.remove_process_set(set_id)
    _registered.pop(set_id).process_set_id = process_set.process_set_id = None
    return True


def find_id(ranks: tuple[int, ...]) -> int | None:
    """Of the set that the runtime has for these ranks, registered by the program or not."""
    known = (set_id for set_id, each in _registered.items() if tuple(each.ranks) == ranks)
    return next(known, _pinned.get(ranks))


def pin(ranks: tuple[int, ...]) -> int:
    """The id of a set that lasts as long as the job. If it is new, every rank must call this."""
    set_id = find_id(ranks)
    _pinned[ranks] = _native.add_process_set(ranks) if set_id is None else set_id
    return _pinned[ranks]


def _register(process_set: ProcessSet, set_id: int) -> None:
    process_set.process_set_id = set_id
    _registered[set_id] = process_set


def prepare_for_init(given: Sequence[ProcessSet], comm: Any) -> list[ProcessSet]:
    """Returns the sets to register. Ranks may give different communicators, as a split yields."""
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
    global_process_set.ranks = list(range(_place.size()))
    ids = {tuple(global_process_set.ranks): 0}
    repeats = []
    for process_set in registered:
        if tuple(process_set.ranks) in ids:
            repeats.append(tuple(process_set.ranks))
        else:
            _register(process_set, ids.setdefault(tuple(process_set.ranks), len(ids)))
    for process_set in (each for each in given if each.mpi_comm):
        process_set.process_set_id = set_id = ids[tuple(process_set.ranks)]
        if set_id != 0:
            _register(process_set, set_id)
    if repeats:
        raise ValueError(f"ranks {list(repeats[0])} are already process set {ids[repeats[0]]}")


def after_shutdown() -> None:
    """The job goes on if torch.distributed still uses it, and then so do the runtime's sets."""
    for set_id in _registered.keys() - {0}:
        process_set = _registered.pop(set_id)
        process_set.process_set_id = None
        _pinned[tuple(process_set.ranks)] = set_id
    if not _native.is_initialized():
        _pinned.clear()
