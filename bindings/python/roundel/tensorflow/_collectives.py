"""The collectives, with the signatures of `horovod.tensorflow`. Device arguments are ignored."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from roundel import _place
from roundel._arguments import as_group, reduction
from roundel._codes import Average, Sum
from roundel._compression import Compressor, NoneCompressor
from roundel._process_sets import ProcessSet, global_process_set, id_of
from roundel.tensorflow import _kernels
from roundel.tensorflow._launch import Call, fence, place
from roundel.tensorflow._library import untraced
from roundel.tensorflow._reductions import is_sparse, reduce_dense, reduce_mixed


@untraced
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
    """Returns postscale_factor * op(prescale_factor * tensor) over all members.

    The default op is Average. `IndexedSlices` stay sparse, and take Sum or Average without factors.
    """
    return grouped_allreduce(
        [tensor],
        average,
        compression=compression,
        op=op,
        prescale_factor=prescale_factor,
        postscale_factor=postscale_factor,
        process_set=process_set,
        ignore_name_scope=ignore_name_scope,
        name=name,
        timeout=timeout,
    )[0]


@untraced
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
    """`allreduce` of several tensors as one operation."""
    tensors = as_group(tensors)
    how = reduction(average, op, prescale_factor, postscale_factor)
    if any(map(is_sparse, tensors)) and how[1:] != (1, 1):
        raise NotImplementedError("IndexedSlices take no prescale_factor or postscale_factor")
    if tf.executing_eagerly():
        _place.size()  # Before init, Horovod raises ValueError for this one collective.
    call = Call(id_of(process_set), name, ignore_name_scope, timeout)
    return reduce_mixed(call, tensors, how, compression)


@untraced
def allgather(
    tensor: Any,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
    timeout: float | None = None,
) -> Any:
    """Returns all members' tensors joined along the first dimension, which may differ."""
    return grouped_allgather([tensor], name, ignore_name_scope, process_set, timeout)[0]


@untraced
def grouped_allgather(
    tensors: Sequence[Any],
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
    timeout: float | None = None,
) -> Any:
    """`allgather` of several tensors as one operation."""
    call = Call(id_of(process_set), name, ignore_name_scope, timeout)
    return _kernels.allgather(call, as_group(tensors))


@untraced
def broadcast(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
    timeout: float | None = None,
) -> Any:
    """Returns the root's tensor. `root_rank` is a rank of the job, also within a set."""
    call = Call(id_of(process_set), name, ignore_name_scope, timeout)
    return _kernels.broadcast(call, [tensor], root_rank)[0]


@untraced
def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
    timeout: float | None = None,
) -> Any:
    """Sends the next `splits[m]` rows to member m, and returns what came, in rank order.

    Without `splits`, the parts are equal. With it, the result is the pair of the output and the
    number of rows that came from each member.
    """
    rows = tf.convert_to_tensor([] if splits is None else splits, dtype_hint=tf.int64)
    if not rows.dtype.is_integer or rows.shape.rank not in (1, None):
        problem = f"splits must be a list of integers, not {splits!r}"
        raise tf.errors.InvalidArgumentError(None, None, problem)
    call = Call(id_of(process_set), name, ignore_name_scope, timeout)
    output, received = _kernels.alltoall(call, tensor, tf.cast(rows, tf.int64))
    return output if splits is None else (output, tf.cast(received, tf.int32))


@untraced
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
    """Returns this member's rows of the Sum or Average.

    Of d rows, each of N members gets d // N, and the first d % N get one more.
    """
    call = Call(id_of(process_set), name, ignore_name_scope, timeout)
    how = (_scattering(op), prescale_factor, postscale_factor)
    return reduce_dense(_kernels.reducescatter, call, [tensor], how, compression)[0]


@untraced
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
    """`reducescatter` of several tensors as one operation."""
    call = Call(id_of(process_set), name, timeout=timeout)
    how = (_scattering(op), prescale_factor, postscale_factor)
    return reduce_dense(_kernels.reducescatter, call, as_group(tensors), how, compression)


def _scattering(op: int) -> int:
    if op not in (Sum, Average):
        raise tf.errors.AbortedError(
            None, None, f"reducescatter takes Sum or Average, not op {op!r}"
        )
    return op


@untraced
def send(
    tensor: Any,
    dst: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    timeout: float | None = None,
) -> Any:
    """Is done once rank `dst` has called `recv`. In a graph, it returns an op.

    The two calls pair by `name`, or in order if there is none. No other rank takes part.
    """
    call = Call(id_of(process_set), name, timeout=timeout)
    return _kernels.send_or_recv("send", call, tensor, dst)


@untraced
def recv(
    tensor: Any,
    src: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    timeout: float | None = None,
) -> Any:
    """Returns what rank `src` sends, which has the shape and dtype of `tensor`."""
    call = Call(id_of(process_set), name, timeout=timeout)
    return _kernels.send_or_recv("recv", call, tensor, src)


@untraced
def barrier(process_set: ProcessSet = global_process_set, timeout: float | None = None) -> Any:
    """Is done once all members have reached it. In a graph, it returns an op."""
    return fence("barrier", id_of(process_set), timeout)


@untraced
def join(process_set: ProcessSet = global_process_set, timeout: float | None = None) -> Any:
    """For a rank that has run out of data: lets the others go on without it until they all have.

    Returns the rank that joined last.
    """
    return fence("join", id_of(process_set), timeout)


# Unlike rank() and its kin, these are read each time that a graph runs.


def rank_op(name: str | None = None) -> Any:
    return place(0, name).rank


def local_rank_op(name: str | None = None) -> Any:
    return place(0, name).local_rank


def local_size_op(name: str | None = None) -> Any:
    return place(0, name).local_size


def size_op(process_set_id: int = 0, name: str | None = None) -> Any:
    return place(process_set_id, name).size


def process_set_included_op(process_set_id: int = 0, name: str | None = None) -> Any:
    """1 if this rank is a member, else 0."""
    return place(process_set_id, name).included
