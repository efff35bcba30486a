"""Each collective's gradient by finite differences of a NumPy model, for a job of three ranks.

A rank's loss is the real part of the sum of its result times some weights. The exact gradient is
that of the sum of all ranks' losses.
"""

import functools

import numpy as np

import roundel.numpy as hvd
from roundel._compat import zip_strict

SIZE = 3
TOLERANCES = {
    "float16": 4e-3,
    "bfloat16": 3e-2,
    "float32": 2e-6,
    "float64": 1e-9,
    "complex64": 2e-6,
    "complex128": 1e-9,
}
_OPS = {"Average": np.mean, "Sum": np.sum, "Min": np.min, "Max": np.max, "Product": np.prod}
_SCALED = {"prescale_factor": -0.5, "postscale_factor": 1.1}

# By rank. Columns have distinct values, a tie for the lowest, one for the highest, and zeros.
_INPUTS = np.array(
    [
        [[1.5, -1.0], [2.0, 0.0], [0.0, 0.75], [0.25, -2.0]],
        [[-0.5, -1.0], [2.0, 1.25], [0.0, -1.5], [1.0, 0.5]],
        [[0.75, 1.0], [0.5, -2.0], [1.5, 1.75], [-1.25, 0.0]],
    ]
)
_SPLITS = [[1, 0, 2], [2, 0, 2], [0, 0, 3]]  # Rank 1 gets nothing, and two ranks keep a row back.


def _exchange(xs, splits):
    parts = [np.split(x, np.cumsum(own)) for x, own in zip_strict(xs, splits)]
    return [np.concatenate([each[rank] for each in parts]) for rank in range(SIZE)]


def _reduced(xs, op, prescale_factor=1, postscale_factor=1):
    return postscale_factor * _OPS[op](prescale_factor * xs, axis=0)


def cases(api, dtype, is_exact, is_uneven):
    """Yields a name, a rank's call, all ranks' results, and the gradient's multiple of the exact.

    Args:
        is_exact: Whether `api` is JAX's, which has exact gradients.
        is_uneven: Whether ranks may give different numbers of rows, which XLA does not allow.
    """
    fewer, more = (1, 1) if is_exact else (1 / SIZE, SIZE)
    for op in ["Average", "Sum", "Product"] + ["Min", "Max"] * ("complex" not in dtype):
        for factors in ({}, _SCALED):
            whole = functools.partial(_reduced, op=op, **factors)
            options = {"op": getattr(api, op), **factors}
            call = functools.partial(api.allreduce, **options)
            yield f"allreduce {options}", call, lambda xs, f=whole: [f(xs)] * SIZE, 1
            if op in ("Average", "Sum"):
                call = functools.partial(api.reducescatter, **options)
                yield f"scatter {options}", call, lambda xs, f=whole: np.array_split(f(xs), 3), more

    def grouped(x):
        group = api.allreduce if is_exact else api.grouped_allreduce
        first, _, second = group([x[:1], np.int32(2) if is_exact else x[0], x[1:]], op=api.Product)
        return first + second

    def whole_group(xs):
        return [xs[:, :1].prod(0) + xs[:, 1:].prod(0)] * SIZE

    yield "grouped", grouped, whole_group, 1
    yield "broadcast", lambda x: api.broadcast(x, 1), lambda xs: [xs[1]] * SIZE, fewer
    yield "allgather", api.allgather, lambda xs: [np.concatenate(xs)] * SIZE, fewer
    yield "alltoall", lambda x: api.alltoall(x[:3]), lambda xs: _exchange(xs, [[1] * 3] * 3), 1
    if is_exact or not is_uneven:
        return
    yield (
        "uneven allgather",
        lambda x: api.allgather(x[: hvd.rank()]),
        lambda xs: [np.concatenate([x[:rank] for rank, x in enumerate(xs)])] * SIZE,
        fewer,
    )
    yield (
        "uneven alltoall",
        lambda x: api.alltoall(x, _SPLITS[hvd.rank()])[0],
        lambda xs: _exchange(xs, _SPLITS),
        1,
    )


def check_all(api, dtype, gradient_of, is_exact=False, conjugates=True, is_uneven=True):
    """`gradient_of(call, x, weights)` returns a gradient as an array, and the name of its dtype."""
    is_complex = "complex" in dtype
    xs = _INPUTS + 1j * _INPUTS * _INPUTS[::-1] if is_complex else _INPUTS
    for name, call, whole, multiple in cases(api, dtype, is_exact, is_uneven):
        # Sevenths show any rounding to a narrower dtype.
        weights = [
            (np.arange(each.size).reshape(each.shape) % 5 + rank - 1 + 2j * is_complex) / 7
            for rank, each in enumerate(whole(xs))
        ]
        expected = multiple * _differences(whole, xs, weights)
        own = weights[hvd.rank()] if is_complex else weights[hvd.rank()].real
        got, got_dtype = gradient_of(call, xs[hvd.rank()], own)
        assert got_dtype == dtype, name
        slack = TOLERANCES[dtype]
        np.testing.assert_allclose(
            got if conjugates else got.conj(), expected, slack, slack, err_msg=name
        )


def _differences(whole, xs, weights):
    """Central differences are exact here: in one element, every loss is linear on either side."""
    gradient = np.zeros_like(xs[0])
    for index in np.ndindex(gradient.shape):
        for direction in [1, 1j] if np.iscomplexobj(xs) else [1]:
            step = np.zeros_like(xs)
            step[(hvd.rank(), *index)] = direction / 64
            pairs = zip_strict(weights, whole(xs + step), whole(xs - step))
            gradient[index] += direction * 32 * sum((w * (a - b)).sum().real for w, a, b in pairs)
    return gradient
