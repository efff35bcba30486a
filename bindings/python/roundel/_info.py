"""Where this process stands in the job, and what the installation can do."""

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


def _info() -> _Info:
    try:
        return _Info(*_native.info())
    except HorovodInternalError as error:
        raise ValueError(str(error)) from None


def is_initialized() -> bool:
    return _native.is_initialized()


def rank() -> int:
    """This process's number in the job, from 0."""
    return _info().rank


def size() -> int:
    """The number of processes in the job."""
    return _info().size


def local_rank() -> int:
    """This process's number among those on its host."""
    return _info().local_rank


def local_size() -> int:
    return _info().local_size


def cross_rank() -> int:
    """This process's number among those with the same local rank."""
    return _info().cross_rank


def cross_size() -> int:
    return _info().cross_size


def is_homogeneous() -> bool:
    """Whether all hosts have as many ranks."""
    return _info().homogeneous


def mpi_built() -> bool:
    """Whether this installation has the Open MPI plugin."""
    return _native.mpi_built()


def gloo_built() -> bool:
    """True: Roundel's own transports do what Gloo does for Horovod."""
    return True


def gloo_enabled() -> bool:
    """Whether the job does without MPI."""
    return not mpi_enabled()


def nccl_built() -> int:
    """NCCL's version, or 0 without it."""
    return _native.nccl_built()


def cuda_built() -> bool:
    """Whether this installation takes CUDA tensors."""
    return nccl_built() != 0


def _not_built() -> bool:
    """False: Roundel does not have this."""
    return False


ccl_built = ddl_built = rocm_built = _not_built


def mpi_enabled() -> bool:
    """Whether MPI is initialised, as it is under mpirun."""
    return is_initialized() and _info().mpi_enabled


def mpi_threads_supported() -> bool:
    """Whether the program may use MPI from its own threads, beside Roundel."""
    if not _info().mpi_enabled:
        raise ValueError("MPI is not in use; start the job with mpirun or `roundelrun --mpi`")
    return _info().mpi_multithreaded
