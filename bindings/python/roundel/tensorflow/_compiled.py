"""The collectives in a function that XLA compiles, which fixes the shape of each result."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from roundel import _native
from roundel._process_sets import with_id
from roundel.tensorflow._call import Call
from roundel.tensorflow._xla import custom_call


class JobInfo(NamedTuple):
    rank: Any
    local_rank: Any
    local_size: Any
    size: Any
    included: Any


def collective(
    kind: str,
    call: Call,
    tensors: Sequence[Any],
    factors: Any = (1.0, 1.0),
    *,
    reduce_op: int = _native.Average,
    root_rank: int = 0,
    likes: Sequence[Any] | None = None,
) -> list[Any]:
    """For a send or a receive, `root_rank` is the other rank."""
    if likes is None:
        likes = [_like_result(kind, call, tensor) for tensor in tensors]
    prescale, postscale = tf.unstack(factors) if tf.is_tensor(factors) else factors
    return custom_call(
        "roundel_collective",
        tensors,
        likes,
        collective=getattr(_native, kind.upper()),
        name=call.key or call.label or "",
        process_set=call.process_set_id,
        timeout=call.seconds,
        op=reduce_op,
        prescale=prescale,
        postscale=postscale,
        peer=root_rank,
    )


def without_result(kind: str, call: Call, tensors: Sequence[Any], peer: int = 0) -> Any:
    """Adds a send or a barrier, and returns an op as a graph does."""
    collective(kind, call, tensors, root_rank=peer, likes=[])
    return tf.no_op()


def join(call: Call) -> Any:
    attributes = {"process_set": call.process_set_id, "timeout": call.seconds}
    return custom_call("roundel_join", [], [tf.constant(0)], **attributes)[0]


def job_info(process_set_id: int) -> JobInfo:
    like = tf.zeros([len(JobInfo._fields)], tf.int32)
    (values,) = custom_call("roundel_rank_info", [], [like], process_set=process_set_id)
    return JobInfo(*tf.unstack(values))


def rows_for_alltoall(call: Call, tensor: Any, splits: Any) -> Any:
    """Returns the rows that `splits` sends, which is empty for all rows."""
    members, known = _size_of(call), tf.get_static_value(splits)
    if known is not None and len(known) == 0:
        return tensor
    if known is None or known.tolist() != [max(known[0], 0)] * members:
        raise ValueError(
            f"under XLA, the splits of an alltoall must be None or {members} equal constants, "
            "because XLA fixes the shape of the result. Call it outside the compiled function"
        )
    # Unlike indexing, this fails if the tensor has too few rows.
    others = tensor.shape.rank - 1
    return tf.slice(tensor, [0] + [0] * others, [known.sum()] + [-1] * others)


def equal_splits(call: Call, tensor: Any) -> Any:
    return tf.fill([_size_of(call)], tf.shape(tensor, tf.int64)[0] // _size_of(call))


def _size_of(call: Call) -> int:
    return len(with_id(call.process_set_id).ranks)


def _like_result(kind: str, call: Call, tensor: Any) -> Any:
    """Assumes that all members give one shape. The runtime refuses a scalar or a non-member."""
    if kind not in ("allgather", "reducescatter") or not tensor.shape.rank:
        return tensor
    if kind == "allgather":
        return tf.tile(tensor, [_size_of(call)] + [1] * (tensor.shape.rank - 1))
    return tensor[with_id(call.process_set_id).rank() or 0 :: _size_of(call)]
