"""Every collective against NumPy, over random dtypes, shapes, strides and process sets."""

import functools
import itertools

import ml_dtypes
import numpy as np
import pytest

import roundel.numpy as hvd
from jobs import Job
from roundel._compat import zip_strict

CASES = 150
NAMES = "? i1 u1 i2 u2 i4 u4 i8 u8 f2 f4 f8 c8 c16"
DTYPES = [np.dtype(name) for name in (*NAMES.split(), ml_dtypes.bfloat16)]
COMBINE = {
    hvd.Sum: np.add,
    hvd.Average: np.add,
    hvd.Min: np.minimum,
    hvd.Max: np.maximum,
    hvd.Product: np.multiply,
}


def is_integer(dtype):
    return dtype.kind in "iu"


def reduced(arrays, op, prescale=1, postscale=1):
    dtype = arrays[0].dtype
    divisor = len(arrays) if op == hvd.Average else 1
    if dtype.kind == "b" or (is_integer(dtype) and (divisor, prescale, postscale) == (1, 1, 1)):
        with np.errstate(over="ignore"):
            return np.asarray(functools.reduce(COMBINE[op], arrays))
    if is_integer(dtype):
        total = functools.reduce(COMBINE[op], [np.trunc(a * prescale) for a in arrays])
        scaled = total * postscale / divisor
        return np.asarray(np.trunc(scaled)).astype(dtype)
    wide = np.float32 if dtype.itemsize == 2 else dtype
    total = functools.reduce(COMBINE[op], [a.astype(wide) * prescale for a in arrays]) * postscale
    if dtype.kind == "c":
        return np.asarray(total.real / divisor + 1j * (total.imag / divisor)).astype(dtype)
    with np.errstate(over="ignore"):
        return np.asarray(total / divisor).astype(dtype)


class Case:
    """Every rank draws the same case, and so knows what the others give. Layouts are its own."""

    def __init__(self, seed, sets):
        self.random = np.random.default_rng(seed)
        self.layouts = np.random.default_rng([seed, hvd.rank()])
        self.members = self.pick(sets)
        self.size = self.members.size()
        self.me = self.members.rank() if self.members.included() else None
        self.options = {"process_set": self.members, "name": self.pick([None, f"case {seed}"])}

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def shape(self, least_dimensions=0):
        dimensions = self.random.integers(least_dimensions, 5)
        longest = [1, 3000, 70, 17, 8][dimensions]
        return tuple(
            self.pick([0, 1, *self.random.integers(1, longest, 9)]) for _ in range(dimensions)
        )

    def values(self, dtype, shape, *, small=False):
        """Small values survive scaling and products of complex numbers exactly."""
        if dtype.kind == "b" or small:
            real = self.random.integers(0 if dtype.kind in "bu" else -2, 2, shape, endpoint=True)
            return np.asarray(
                real + 1j * real.T.reshape(shape) if dtype.kind == "c" else real
            ).astype(dtype)
        if is_integer(dtype):
            bounds = np.iinfo(dtype)
            return self.random.integers(bounds.min, bounds.max, shape, dtype, endpoint=True)
        real, imaginary = self.random.normal(size=(2, *shape))
        return np.asarray(real + 1j * imaginary if dtype.kind == "c" else real).astype(dtype)

    def laid_out(self, array):
        """The same values, with axes in any order, in either direction, and with gaps."""
        order = self.layouts.permutation(array.ndim)
        steps = self.layouts.choice([1, 1, 1, 2, -1, -3], array.ndim)
        base = np.zeros([array.shape[a] * abs(s) for a, s in zip_strict(order, steps)], array.dtype)
        view = base[(..., *(slice(None, None, step) for step in steps))].transpose(
            np.argsort(order)
        )
        view[...] = array
        return view

    def reduction(self, ops, least_dimensions):
        """Returns the keywords, this rank's inputs and the whole results."""
        op = self.pick(ops)
        factors = self.pick([(1, 1), (1, 1), (0.5, 1), (2, 0.25), (1, 1.5)])
        scaled = factors != (1, 1)
        dtypes = [
            dtype
            for dtype in DTYPES
            if not (dtype.kind == "b" and (op in (hvd.Sum, hvd.Average) or scaled))
            and not (dtype.kind == "c" and op in (hvd.Min, hvd.Max))
            and not (is_integer(dtype) and op == hvd.Product and scaled)
        ]
        inputs, results = [], []
        for _ in range(self.pick([1, 1, 2, 4])):
            dtype, shape = self.pick(dtypes), self.shape(least_dimensions)
            small = is_integer(dtype) and (scaled or op == hvd.Average)
            small |= dtype.kind == "c" and op == hvd.Product
            arrays = [self.values(dtype, shape, small=small) for _ in range(self.size)]
            inputs.append(self.laid_out(arrays[self.me]))
            results.append(reduced(arrays, op, *factors))
        return (
            {"op": op, "prescale_factor": factors[0], "postscale_factor": factors[1]},
            inputs,
            results,
        )

    def call(self, collective, inputs, *arguments, in_place=False, **keywords):
        """Uses one of the collective's forms, and returns a function that gives the outputs."""
        grouped = isinstance(inputs, list) and (len(inputs) > 1 or self.pick([False, True]))
        single = isinstance(inputs, list) and not grouped
        # Ranks need not agree on these two.
        is_async = self.layouts.random() < 0.7
        in_place = in_place and self.layouts.random() < 0.5
        name = "grouped_" * grouped + collective + "_async" * is_async + "_" * in_place
        result = getattr(hvd, name)(
            inputs[0] if single else inputs, *arguments, **keywords, **self.options
        )

        def outputs():
            finished = hvd.synchronize(result) if is_async else result
            return finished if isinstance(finished, (list, tuple)) else [finished]

        return outputs

    def allreduce(self):
        keywords, inputs, results = self.reduction(list(COMBINE), 0)
        return self.call("allreduce", inputs, in_place=True, **keywords), results

    def reducescatter(self):
        keywords, inputs, results = self.reduction([hvd.Sum, hvd.Average], 1)
        shares = [np.array_split(result, self.size)[self.me] for result in results]
        return self.call("reducescatter", inputs, **keywords), shares

    def broadcast(self):
        dtype, shape, root = self.pick(DTYPES), self.shape(), self.random.integers(self.size)
        arrays = [self.values(dtype, shape) for _ in range(self.size)]
        mine = self.laid_out(arrays[self.me])
        return self.call("broadcast", mine, self.members.ranks[root], in_place=True), [arrays[root]]

    def allgather(self):
        inputs, results = [], []
        for _ in range(self.pick([1, 3])):
            dtype, (most, *row) = self.pick(DTYPES), self.shape(1)
            arrays = [
                self.values(dtype, (rows, *row))
                for rows in self.random.integers(most + 1, size=self.size)
            ]
            inputs.append(self.laid_out(arrays[self.me]))
            results.append(np.concatenate(arrays))
        return self.call("allgather", inputs), results

    def alltoall(self):
        dtype, (most, *row) = self.pick(DTYPES), self.shape(1)
        splits = self.random.integers(most + 1, size=(self.size, self.size))
        parts = [[self.values(dtype, (rows, *row)) for rows in sent] for sent in splits]
        mine = self.laid_out(np.concatenate(parts[self.me]))
        expected = [
            np.concatenate([sent[self.me] for sent in parts]),
            splits[:, self.me].astype("i4"),
        ]
        return self.call("alltoall", mine, splits[self.me]), expected


def is_close(got, wanted):
    """But for the roundings of a sum that is taken in stages."""
    if is_integer(got.dtype) or got.dtype.kind == "b":
        return np.array_equal(got, wanted)
    slack = hvd.size() * float(ml_dtypes.finfo(got.dtype).eps)
    got, wanted = got.astype(complex), wanted.astype(complex)
    return np.allclose(got, wanted, rtol=slack, atol=slack * np.abs(wanted).max(initial=hvd.size()))


def check_cases(same):
    everyone = range(hvd.size())
    subsets = [c for n in range(1, hvd.size()) for c in itertools.combinations(everyone, n)]
    sets = [hvd.add_process_set(ranks) for ranks in subsets[:: len(subsets) // 5 + 1]]
    sets += [hvd.global_process_set] * (len(sets) + 1)
    kinds = [Case.allreduce] * 3 + [
        Case.reducescatter,
        Case.broadcast,
        Case.allgather,
        Case.alltoall,
    ]
    checked = 0
    # Several are in flight at a time, so that they fuse.
    for first in range(0, CASES, 10):
        cases = {seed: Case(seed, sets) for seed in range(first, first + 10)}
        started = {seed: c.pick(kinds)(c) for seed, c in cases.items() if c.me is not None}
        for seed, (outputs, expected) in started.items():
            for got, wanted in zip_strict(outputs(), expected):
                assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), f"seed {seed}"
                assert same(got, wanted), f"seed {seed}"
                checked += 1
    return checked


SMALL = {"ROUNDEL_STAGING_BYTES": 4096, "ROUNDEL_CACHE_CAPACITY": 7}


@pytest.mark.parametrize("size", [1, 2, 3, 5, 8])
@pytest.mark.long_except("shm-[125]|mpi-2|tcp-3")
def test_collectives_equal_numpy(size, transport):
    with Job(size, transport, ROUNDEL_DETERMINISTIC=int(transport != "shm"), **SMALL) as job:
        assert min(job.run(check_cases, np.array_equal)) >= CASES // 2
        assert job.finish() == 0


@pytest.mark.parametrize("slots", [(2, 2), (1, 2, 3), (1, 1, 1, 1, 1)])
@pytest.mark.long_except("slots1")
def test_collectives_between_hosts_are_close_to_numpy(slots):
    hosts = ",".join(f"127.0.0.{host}:{count}" for host, count in enumerate(slots, start=2))
    with Job(sum(slots), "gloo", launcher=["roundelrun", "-H", hosts], **SMALL) as job:
        assert min(job.run(check_cases, is_close)) >= CASES // 2
