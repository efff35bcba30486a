"""For the PyTorch tests that need a real GPU."""

import os

import pytest
import torch

import roundel.torch as hvd

needs_gpu = pytest.mark.skipif(os.environ.get("TEST_DEVICE") != "cuda", reason="it needs a GPU")


def own_device():
    count = torch.cuda.device_count()
    if hvd.size() > count:
        # With different host ids, NCCL lets ranks share a GPU.
        os.environ["NCCL_HOSTID"] = str(os.getpid())
    device = torch.device("cuda", hvd.rank() % count)
    torch.cuda.set_device(device)
    return device
