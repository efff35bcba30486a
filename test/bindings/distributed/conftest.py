import cloudpickle
import pytest
import torch.distributed as dist

from distributed_calls import SIZE
from jobs import kept


def prepare():
    import roundel.torch  # noqa: F401 - old versions of PyTorch do not find the back end alone.

    # Keep the store open, or a rank might connect just as rank 0 garbage-collects it.
    if "store" not in kept:
        kept["store"] = next(dist.rendezvous("env://"))


@pytest.fixture
def processes(shared_job):
    """Runs a function on processes that have joined no job."""

    def run(function, *arguments):
        settings = {"ROUNDEL_DEADLOCK_TIMEOUT": 1, "GLOO_SOCKET_IFNAME": "lo"}
        return shared_job(function, *arguments, size=SIZE, init=False, **settings)

    run(prepare)
    return run


@pytest.fixture
def ranks(processes, request):
    """Runs `function(rank)` on every rank, with a new default group for each test."""
    processes(lambda: dist.init_process_group("roundel"))
    cloudpickle.register_pickle_by_value(request.module)
    yield lambda function: processes(lambda: function(dist.get_rank()))
    processes(lambda: dist.is_initialized() and dist.destroy_process_group())
