"""Random sequences of torch.distributed's calls give on Roundel what they give on Gloo."""

import pytest
import torch.distributed as dist

from jobs import Job
from random_calls import compare_with_gloo

SEEDS_IN_A_RUN = 50


def start():
    import roundel.torch  # noqa: F401 - old versions of PyTorch do not find the back end alone.

    dist.init_process_group("roundel")


@pytest.mark.parametrize(
    ("size", "transport", "seeds"),
    [
        (3, "tcp", range(12)),
        pytest.param(4, "shm", range(100, 700), marks=pytest.mark.long),
        pytest.param(4, "tcp", range(700, 900), marks=pytest.mark.long),
        pytest.param(3, "mpi", range(900, 1100), marks=pytest.mark.long),
    ],
)
def test_random_calls_equal_gloos(size, transport, seeds):
    with Job(size, transport, init=False, GLOO_SOCKET_IFNAME="lo") as job:
        job.run(start)
        for first in range(0, len(seeds), SEEDS_IN_A_RUN):
            job.run(compare_with_gloo, seeds[first : first + SEEDS_IN_A_RUN])
        assert job.finish() == 0, job.output
