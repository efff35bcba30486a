"""Helpers for the tests of torch.distributed, which run on every version of PyTorch since 2.1."""

import pytest
import torch
import torch.distributed as dist

SIZE = 3
sync_and_async = pytest.mark.parametrize("async_op", [False, True])

all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def needs_torch(version):
    return pytest.mark.skipif(torch.__version__ < version, reason=f"it needs PyTorch {version}")


def call(collective, *arguments, async_op, **keywords):
    work = collective(*arguments, async_op=async_op, **keywords)
    assert (work is not None) == async_op
    if async_op:
        work.wait()


def input_of(rank):
    """A strided view whose values differ from rank to rank."""
    return (torch.arange(12.0).view(3, 4) + 100 * rank).t()[::2]


def all_inputs():
    return torch.stack([input_of(rank) for rank in range(SIZE)])


def summed(value, group=None):
    tensor = torch.tensor(value)
    dist.all_reduce(tensor, group=group)
    return tensor.item()
