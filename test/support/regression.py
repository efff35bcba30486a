"""A small problem in NumPy, for frameworks to train on alone and on two ranks."""

import numpy as np

from roundel._compat import zip_strict

STEPS = 50
BATCH = 8
SHAPES = [(4, 6), (6,), (6, 2), (2,)]


def weights(seed):
    random = np.random.default_rng(seed)
    return [random.normal(size=shape).astype(np.float32) / 2 for shape in SHAPES]


def data(rank=0, size=1, steps=STEPS):
    """A rank's rows of all batches, in order."""
    random = np.random.default_rng(0)
    inputs = random.normal(size=(steps * BATCH, 4)).astype(np.float32)
    return inputs[rank::size], np.sin(3 * inputs[rank::size, :2])


def batches(rank=0, size=1, steps=STEPS):
    return list(zip_strict(*(np.split(each, steps) for each in data(rank, size, steps))))


def assert_equal_one_process(results, tolerance=1e-5):
    """Takes each rank's weights from the job and from training alone."""
    for trained, alone in results:
        for own, first, expected in zip_strict(trained, results[0][0], alone):
            np.testing.assert_array_equal(own, first)
            np.testing.assert_allclose(own, expected, rtol=0, atol=tolerance)
    assert not np.allclose(results[0][1][0], weights(0)[0], atol=100 * tolerance), "nothing learnt"
