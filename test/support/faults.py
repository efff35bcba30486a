"""Faults for the guards to find, and what they must say. The same in every framework."""

import re

import numpy as np

STEPS_TO_NOTICE = 100


def with_one_bit_flipped(array):
    flipped = np.array(array)
    flipped.reshape(-1).view(np.uint8)[-array.itemsize] ^= 1
    return flipped


def assert_drift(warnings_by_rank, name, rank=1):
    """Every rank has had one warning, which names the parameter and the odd rank."""
    for (message,) in warnings_by_rank:
        assert re.match(rf'step \d+: replicas of "[^"]*{re.escape(name)}[^"]*" differ', message)
        assert f"rank {rank} (" in message


def assert_nan_source(warnings_by_rank, step, name, rank=1):
    for (message,) in warnings_by_rank:
        assert re.match(rf'step {step}: the gradient of "[^"]*{re.escape(name)}[^"]*"', message)
        assert re.search(rf"NaN or infinite on rank {rank} \([^)]+\)$", message)
