"""Ranks that meet through the store of torchrun, which outlives them."""

import datetime
import importlib
import inspect
import os
import time
from unittest import mock

import pytest
import torch.distributed as dist

import roundel.numpy as hvd
from jobs import Job, raised


@pytest.fixture(scope="module")
def job():
    with Job(2, "auto", init=False) as job:
        yield job


@pytest.fixture
def store():
    return dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)


def restart(port, restart_counts, seconds=60):
    """Gives the rank the environment of a new process on its own host."""
    rank = os.environ["RANK"]
    for name in [name for name in os.environ if name.startswith(("ROUNDEL_", "HOROVOD_"))]:
        del os.environ[name]
    os.environ.update(
        LOCAL_WORLD_SIZE="1",
        MASTER_PORT=str(port),
        ROUNDEL_START_TIMEOUT=str(seconds),
        TORCHELASTIC_RESTART_COUNT=str(restart_counts[int(rank)]),
        TORCHELASTIC_RUN_ID="test",
        TORCHELASTIC_USE_AGENT_STORE="True",
    )


def size_from_init():
    hvd.init()
    size = hvd.allreduce(1, op=hvd.Sum)
    hvd.shutdown()
    return size


def size_from_init_in_older_pytorch():
    """PyTorch 2.1 puts the count of restarts into the prefix of the store that it returns."""
    store, rank, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(f"attempt_{os.environ['TORCHELASTIC_RESTART_COUNT']}", store)
    with mock.patch.object(dist, "rendezvous", return_value=iter([(store, rank, size)])):
        return size_from_init()


def size_from_backend():
    importlib.import_module("roundel.torch")  # Before 2.14, PyTorch does not find the back end.
    dist.init_process_group("roundel", timeout=datetime.timedelta(seconds=60))
    size = hvd.allreduce(1, op=hvd.Sum)
    dist.destroy_process_group()
    return size


def with_rank_0_late(function):
    """The other rank then finds only the keys of earlier attempts."""
    time.sleep(0.1 if os.environ["RANK"] == "0" else 0)
    return function()


needs_one_store = pytest.mark.skipif(
    "RESTART_COUNT" in inspect.getsource(inspect.getmodule(dist.rendezvous)),
    reason="this PyTorch gives a back end, Gloo too, a store for each count of restarts",
)


@pytest.mark.parametrize(
    "find_size",
    [
        size_from_init,
        size_from_init_in_older_pytorch,
        pytest.param(size_from_backend, marks=needs_one_store),
    ],
)
def test_ranks_meet_whatever_their_restart_counts(job, store, find_size):
    # A host counts a restart only if one of its own ranks has failed.
    for restart_counts in [(0, 0), (0, 1), (1, 1), (1, 1)]:
        job.run(restart, store.port, restart_counts)
        assert job.run(with_rank_0_late, find_size) == [2, 2]


@pytest.mark.parametrize("absent", [0, 1])
def test_an_attempt_that_lacked_a_rank_does_not_disturb_the_next(job, store, absent):
    job.run(restart, store.port, (0, 0), 1)  # PyTorch 2.1 takes only whole seconds.
    [error] = job.run(lambda: raised(hvd.PeerError, hvd.init), ranks=[1 - absent])
    assert error.ranks == [absent]
    assert f"rank {absent} did not call init" in str(error)
    job.run(restart, store.port, (0, 0))
    assert job.run(with_rank_0_late, size_from_init) == [2, 2]
