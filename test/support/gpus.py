"""For the tests that run on a real GPU."""

import ctypes
import os

import pytest

import roundel.numpy as hvd

IS_REAL = os.environ.get("TEST_DEVICE") == "cuda"

needs_gpu = pytest.mark.skipif(not IS_REAL, reason="it needs a GPU")


def own_ordinal():
    driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    assert driver.cuInit(0) == driver.cuDeviceGetCount(ctypes.byref(count)) == 0
    if hvd.size() > count.value:
        # With different host ids, NCCL lets ranks share a GPU.
        os.environ["NCCL_HOSTID"] = str(os.getpid())
    return hvd.rank() % count.value


def own_device():
    """For PyTorch, which the other frameworks' environments may lack."""
    import torch

    device = torch.device("cuda", own_ordinal())
    torch.cuda.set_device(device)
    return device
