"""Reduces tensors that may be compressed or sparse."""

from functools import partial
from typing import Any

import tensorflow as tf

from roundel import _native
from roundel._arguments import Reduction
from roundel._compression import Compressor, run_compressed
from roundel._policy import Tensors
from roundel.tensorflow import _kernels
from roundel.tensorflow._call import Call
from roundel.tensorflow._launch import job_info


def is_sparse(tensor: Any) -> bool:
    return isinstance(tensor, tf.IndexedSlices)


def divide(tensor: Any, count: Any) -> Any:
    divisor = tf.cast(count, tensor.dtype)
    if is_sparse(tensor):
        return tf.IndexedSlices(tensor.values / divisor, tensor.indices, tensor.dense_shape)
    return tensor / divisor


def reduce_dense(
    kind: str, call: Call, tensors: Tensors, details: Reduction, compression: type[Compressor]
) -> list[Any]:
    op, prescale, postscale = details
    dense = [tf.convert_to_tensor(tensor) for tensor in tensors]
    if tf.is_tensor(prescale) or tf.is_tensor(postscale):
        factors = tf.stack([_as_float64(prescale), _as_float64(postscale)])
    else:
        factors = [float(prescale), float(postscale)]
    run = partial(_kernels.run_group, kind, call, reduce_op=op)
    return run_compressed(lambda packed: run(packed, factors), dense, compression)


def _as_float64(factor: Any) -> Any:
    return tf.cast(factor, tf.float64) if tf.is_tensor(factor) else tf.constant(factor, tf.float64)


def reduce_sparse(call: Call, tensors: Tensors, op: int) -> list[Any]:
    """Gathers all ranks' slices, whose concatenation represents the sum."""
    if not tensors:
        return []
    if op not in (_native.Sum, _native.Average):
        raise NotImplementedError(
            "IndexedSlices take only Sum or Average; pass sparse_as_dense=True"
        )
    parts = _kernels.allgather(call, [part for t in tensors for part in (t.values, t.indices)])
    values, indices = parts[::2], parts[1::2]
    if op == _native.Average:
        members = job_info(call.process_set_id).size
        values = [divide(each, members) for each in values]
    return list(map(tf.IndexedSlices, values, indices, [t.dense_shape for t in tensors]))


def reduce_mixed(
    call: Call, tensors: Tensors, details: Reduction, compression: type[Compressor]
) -> list[Any]:
    """Reduces dense and sparse tensors. The scale factors apply only to the dense ones."""
    dense = [tensor for tensor in tensors if not is_sparse(tensor)]
    results = {
        True: iter(reduce_sparse(call, list(filter(is_sparse, tensors)), details[0])),
        False: iter(reduce_dense("allreduce", call, dense, details, compression)),
    }
    return [next(results[is_sparse(tensor)]) for tensor in tensors]
