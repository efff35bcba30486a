"""Splits tensors into buckets, each of which becomes one operation."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

# Large enough to hide an operation's overhead, and small enough to overlap with computation.
_BUCKET_BYTES = 16 << 20
_MAX_BUCKET_TENSORS = 4096


def split_into_buckets(indices: Iterable[int], tensors: Sequence[Any]) -> Iterator[list[int]]:
    """Splits `indices` into consecutive buckets, by the sizes of the tensors that they select."""
    bucket: list[int] = []
    filled = 0
    for index in indices:
        bucket.append(index)
        shape = tf.TensorShape(tensors[index].shape)
        extents = shape.as_list() if shape.is_fully_defined() else []
        filled += math.prod(extents) * tf.as_dtype(tensors[index].dtype).size
        if filled >= _BUCKET_BYTES or len(bucket) == _MAX_BUCKET_TENSORS:
            yield bucket
            bucket, filled = [], 0
    if bucket:
        yield bucket
