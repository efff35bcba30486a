"""Splits tensors into buckets, each of which becomes one operation."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from roundel import _native


def split_into_buckets(indices: Iterable[int], tensors: Sequence[Any]) -> list[list[int]]:
    """Splits `indices` into consecutive buckets, by the sizes of the tensors that they select."""
    indices = list(indices)
    numbers = iter(_native.assign_buckets(tuple(_bytes_of(tensors[i]) for i in indices)))
    return [list(bucket) for _, bucket in itertools.groupby(indices, lambda _: next(numbers))]


def _bytes_of(tensor: Any) -> int:
    return int((tf.TensorShape(tensor.shape).num_elements() or 0) * tf.as_dtype(tensor.dtype).size)
