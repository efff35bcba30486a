"""The collectives, with the signatures of `horovod.tensorflow`. Device arguments are ignored."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from roundel import _info
from roundel._arguments import Reduction, as_group, reduction
from roundel._compression import Compressor, NoneCompressor
from roundel._native import Average, Sum
from roundel._process_sets import ProcessSet, global_process_set, id_of
from roundel.tensorflow import _kernels
from roundel.tensorflow._call import Call
from roundel.tensorflow._launch import fence, job_info
from roundel.tensorflow._library import no_autograph
from roundel.tensorflow._reductions import is_sparse, reduce_dense, reduce_mixed


@no_autograph
def allreduce(
    tensor: Any,
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: type[Compressor] = NoneCompressor,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    timeout: float | None = None,
) -> Any:
    """Returns `postscale_factor * op(prescale_factor * tensor)` over all members of the set.

    The default `op` is `Average`. `IndexedSlices` stay sparse. They take only `Sum` or `Average`,
    and no scale factors.
    """
    options = (compression, op, prescale_factor, postscale_factor, process_set, ignore_name_scope)
    return grouped_allreduce([tensor], average, "", "", *options, name, timeout)[0]


@no_autograph
def grouped_allreduce(
    tensors: Sequence[Any],
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: type[Compressor] = NoneCompressor,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    name: str | None = None,
    timeout: float | None = None,
) -> list[Any]:
    """Runs `allreduce` on several tensors as one operation, and returns the results."""
    tensors = as_group(tensors)
    details = reduction(average, op, prescale_factor, postscale_factor)
    if any(map(is_sparse, tensors)) and details[1:] != (1, 1):
        raise NotImplementedError("IndexedSlices take no prescale_factor or postscale_factor")
    if tf.executing_eagerly():
        _info.size()  # Raises ValueError before init(), as Horovod does for allreduce only.
    call = Call(id_of(process_set), name, ignore_name_scope, timeout)
    return reduce_mixed(call, tensors, details, compression)


@no_autograph
def allgather(
    tensor: Any,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
    timeout: float | None = None,
) -> Any:
    """Concatenates all members' tensors along the first dimension, whose size may differ."""
    return grouped_allgather([tensor], name, ignore_name_scope, process_set, timeout)[0]


@no_autograph
def grouped_allgather(
    tensors: Sequence[Any],
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
    timeout: float | None = None,
) -> Any:
    """Runs `allgather` on several tensors as one operation, and returns the results."""
    call = Call(id_of(process_set), name, ignore_name_scope, timeout)
    return _kernels.allgather(call, as_group(tensors))


@no_autograph
def broadcast(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
    timeout: float | None = None,
) -> Any:
    """Returns the tensor that `root_rank` passed."""
    call = Call(id_of(process_set), name, ignore_name_scope, timeout)
    return _kernels.broadcast(call, [tensor], root_rank)[0]


@no_autograph
def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
    timeout: float | None = None,
) -> Any:
    """Sends `splits[m]` consecutive rows to member m, or equal parts if `splits` is None.

    Returns:
        The received rows in rank order. With `splits`, a pair of those rows and the number of rows
        from each member.
    """
    rows = tf.convert_to_tensor([] if splits is None else splits, dtype_hint=tf.int64)
    if not rows.dtype.is_integer or rows.shape.rank not in (1, None):
        problem = f"splits must be a list of integers, not {splits!r}"
        raise tf.errors.InvalidArgumentError(None, None, problem)
    call = Call(id_of(process_set), name, ignore_name_scope, timeout)
    output, received = _kernels.alltoall(call, tensor, tf.cast(rows, tf.int64))
    return output if splits is None else (output, tf.cast(received, tf.int32))


@no_autograph
def reducescatter(
    tensor: Any,
    device_dense: str = "",
    compression: type[Compressor] = NoneCompressor,
    op: int = Average,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    timeout: float | None = None,
) -> Any:
    """Reduces with `Sum` or `Average`, and returns this member's share of the rows.

    Of d rows, each of N members gets `d // N`, and the first `d % N` members get one more.
    """
    call = Call(id_of(process_set), name, ignore_name_scope, timeout)
    return _reducescatter(call, [tensor], (op, prescale_factor, postscale_factor), compression)[0]


@no_autograph
def grouped_reducescatter(
    tensors: Sequence[Any],
    device_dense: str = "",
    compression: type[Compressor] = NoneCompressor,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
    timeout: float | None = None,
) -> list[Any]:
    """Runs `reducescatter` on several tensors as one operation, and returns the results."""
    call = Call(id_of(process_set), name, timeout=timeout)
    return _reducescatter(call, tensors, (op, prescale_factor, postscale_factor), compression)


def _reducescatter(call: Call, tensors: Any, details: Reduction, compression: Any) -> list[Any]:
    if details[0] not in (Sum, Average):
        problem = f"reducescatter takes Sum or Average, not op {details[0]!r}"
        raise tf.errors.AbortedError(None, None, problem)
    return reduce_dense("reducescatter", call, as_group(tensors), details, compression)


@no_autograph
def send(
    tensor: Any,
    dst: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    timeout: float | None = None,
) -> Any:
    """Sends `tensor` to rank `dst`, waiting for its `recv`. In a graph, returns an op."""
    call = Call(id_of(process_set), name, timeout=timeout)
    return _kernels.send_or_recv("send", call, tensor, dst)


@no_autograph
def recv(
    tensor: Any,
    src: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    timeout: float | None = None,
) -> Any:
    """Returns the tensor that rank `src` sends, which must have the shape and dtype of `tensor`."""
    call = Call(id_of(process_set), name, timeout=timeout)
    return _kernels.send_or_recv("recv", call, tensor, src)


@no_autograph
def barrier(process_set: ProcessSet = global_process_set, timeout: float | None = None) -> Any:
    """Completes once all members have reached it. In a graph, returns an op."""
    return fence("barrier", Call(id_of(process_set), timeout=timeout))


@no_autograph
def join(process_set: ProcessSet = global_process_set, timeout: float | None = None) -> Any:
    """Lets the other ranks' collectives proceed without this rank, until all ranks have joined.

    Call it when this rank runs out of data. It returns the rank that joined last.
    """
    return fence("join", Call(id_of(process_set), timeout=timeout))


def rank_op(name: str | None = None) -> Any:
    """Returns `rank()` as a tensor that is evaluated each time the graph runs."""
    return job_info(0, name).rank


def local_rank_op(name: str | None = None) -> Any:
    """Returns `local_rank()` as a tensor that is evaluated each time the graph runs."""
    return job_info(0, name).local_rank


def local_size_op(name: str | None = None) -> Any:
    """Returns `local_size()` as a tensor that is evaluated each time the graph runs."""
    return job_info(0, name).local_size


def size_op(process_set_id: int = 0, name: str | None = None) -> Any:
    """Returns the set's size as a tensor that is evaluated each time the graph runs."""
    return job_info(process_set_id, name).size


def process_set_included_op(process_set_id: int = 0, name: str | None = None) -> Any:
    """Returns a tensor that is 1 if this rank is in the set when the graph runs, and else 0."""
    return job_info(process_set_id, name).included
