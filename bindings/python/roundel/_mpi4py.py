"""Converts mpi4py's communicators to lists of ranks, which are all that the runtime takes."""

import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

_SIZE_VARIABLES = ("ROUNDEL_SIZE", "WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_SINGLETON_MESSAGE = (
    "mpi4py takes this process for a job of one, since MPI has not started it. "
    "Start the job with `roundelrun --mpi` or with mpirun"
)


def _mpi() -> Any:
    """Returns `mpi4py.MPI` if the program has imported it. Importing it would initialise MPI."""
    return sys.modules.get("mpi4py.MPI")


def is_communicator(value: object) -> bool:
    return _mpi() is not None and isinstance(value, _mpi().Comm)


def _is_singleton() -> bool:
    """Whether MPI sees a single process, although the launcher has started several."""
    mpi = _mpi()
    if mpi is None or not mpi.Is_initialized() or mpi.Is_finalized() or mpi.COMM_WORLD.size > 1:
        return False
    sizes = (os.environ[name] for name in _SIZE_VARIABLES if name in os.environ)
    return next(sizes, "1") != "1"


def warn_if_singleton() -> None:
    if _is_singleton():
        warnings.warn(_SINGLETON_MESSAGE, RuntimeWarning, stacklevel=3)


def ranks_within(part: Any, whole: Any) -> list[int]:
    """Translates each rank of the communicator `part` to its rank in `whole`."""
    groups = part.Get_group(), whole.Get_group()
    ranks: list[int] = _mpi().Group.Translate_ranks(groups[0], range(part.size), groups[1])
    for group in groups:
        group.Free()
    if _mpi().UNDEFINED in ranks:
        raise ValueError("a process set's communicator has ranks that are not in comm")
    return ranks


def world_ranks(comm: Any) -> list[int]:
    if _is_singleton():
        raise ValueError(_SINGLETON_MESSAGE)
    if not comm:
        raise ValueError("comm is MPI.COMM_NULL, so this process is in no job")
    return ranks_within(comm, _mpi().COMM_WORLD)


def gather_sets(comm: Any, own: Sequence[list[int]]) -> list[list[int]]:
    """Returns the distinct sets that any rank has passed, in the same order on all ranks."""
    given = (tuple(ranks) for sets in comm.allgather(own) for ranks in sets)
    return [list(ranks) for ranks in dict.fromkeys(given)]
