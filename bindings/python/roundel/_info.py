"""Queries for this process's rank in the job, and for the features of the installation."""

from typing import NamedTuple

from roundel import _native
from roundel.common.exceptions import HorovodInternalError


class _Info(NamedTuple):
    rank: int
    size: int
    local_rank: int
    local_size: int
    cross_rank: int
    cross_size: int
    homogeneous: bool
    mpi_enabled: bool
    mpi_multithreaded: bool


def _query() -> _Info:
    try:
        return _Info(*_native.info())
    except HorovodInternalError as error:
        raise ValueError(str(error)) from None


def is_initialized() -> bool:
    """Returns whether this process is in a job, as it is between `init` and `shutdown`."""
    return _native.is_initialized()


def rank() -> int:
    """Returns this process's index in the job, from 0 to `size() - 1`."""
    return _query().rank


def size() -> int:
    """Returns the number of processes in the job."""
    return _query().size


def local_rank() -> int:
    """Returns this process's index among the job's processes on its host."""
    return _query().local_rank


def local_size() -> int:
    """Returns the number of the job's processes on this host."""
    return _query().local_size


def cross_rank() -> int:
    """Returns this process's index among the processes with the same local rank."""
    return _query().cross_rank


def cross_size() -> int:
    """Returns the number of processes with the same local rank as this one."""
    return _query().cross_size


def is_homogeneous() -> bool:
    """Returns whether every host has the same number of ranks."""
    return _query().homogeneous


def mpi_built() -> bool:
    """Returns whether this installation has the Open MPI plugin."""
    return _native.mpi_built()


def gloo_built() -> bool:
    """Returns True, because Roundel's own transports take the role that Gloo has in Horovod."""
    return True


def gloo_enabled() -> bool:
    """Returns whether the job runs without MPI."""
    return not mpi_enabled()


def nccl_built() -> int:
    """Returns the NCCL version, or 0 if this installation has no NCCL support."""
    return _native.nccl_built()


def cuda_built() -> bool:
    """Returns whether this installation accepts CUDA tensors."""
    return nccl_built() != 0


def _not_built() -> bool:
    """Returns False, because Roundel does not support this library."""
    return False


ccl_built = ddl_built = rocm_built = _not_built


def mpi_enabled() -> bool:
    """Returns whether the job uses MPI, as it does under `mpirun`."""
    return is_initialized() and _query().mpi_enabled


def mpi_threads_supported() -> bool:
    """Returns whether the program may call MPI from its own threads while Roundel runs."""
    if not _query().mpi_enabled:
        raise ValueError("MPI is not in use; start the job with mpirun or `roundelrun --mpi`")
    return _query().mpi_multithreaded
