"""The collectives on dense tensors, and their gradients. The linear ones have Horovod's."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from roundel import _native, _slopes
from roundel._compat import zip_strict
from roundel.tensorflow._launch import Call, collective, job_info


def run_group(
    kind: str, call: Call, tensors: Sequence[Any], *details: Any, **attributes: Any
) -> Any:
    tensors = [tf.convert_to_tensor(tensor) for tensor in tensors]
    if not tensors:
        return []
    return list(collective(kind, call, tensors[0], *details, tensors, **attributes))


def allreduce(call: Call, tensors: Sequence[Any], op: int, factors: Any = (1.0, 1.0)) -> Any:
    return run_group("allreduce", call, tensors, factors, reduce_op=op)


def allgather(call: Call, tensors: Sequence[Any]) -> Any:
    return run_group("allgather", call, tensors)


def broadcast(call: Call, tensors: Sequence[Any], root_rank: int) -> Any:
    return run_group("broadcast", call, tensors, root_rank=root_rank)


def alltoall(call: Call, tensor: Any, splits: Any) -> Any:
    """Returns the output and the received splits. `splits` is int64, and empty for equal parts."""
    tensor = tf.convert_to_tensor(tensor)
    return collective("alltoall", call, tensor, splits, tensor)


def send_or_recv(kind: str, call: Call, tensor: Any, peer: int) -> Any:
    tensor = tf.convert_to_tensor(tensor)
    return collective(kind, call, tensor, tensor, peer=peer)


def _group_gradient(compute: Callable[[Any, Call, list[Any], list[Any]], list[Any]]) -> Any:
    """Wraps `compute(op, call, inputs, upstream)`, which sees only the differentiable tensors."""

    def gradient(op: Any, *upstream: Any) -> list[Any]:
        first = len(op.inputs) - len(upstream)
        # Select by dtype, on which all ranks agree. They may want different gradients.
        dtypes = op.get_attr("T")
        floats = [i for i, dtype in enumerate(dtypes) if dtype.is_floating or dtype.is_complex]
        inputs = [op.inputs[first + i] for i in floats]
        dense = [_as_gradient_of(op.outputs[i], upstream[i]) for i in floats]
        results = dict(zip_strict(floats, compute(op, _call_of(op), inputs, dense)))
        return [results.get(index - first) for index in range(len(op.inputs))]

    return gradient


def _as_gradient_of(output: Any, upstream: Any) -> Any:
    """A tape passes its `output_gradients` on as they are, even if their dtype is another."""
    if upstream is None:
        return tf.zeros_like(output)
    return tf.cast(tf.convert_to_tensor(upstream), output.dtype)


def _call_of(op: Any) -> Call:
    return Call(op.get_attr("process_set"), timeout=op.inputs[1])


def _allreduce_gradients(op: Any, call: Call, inputs: list[Any], upstream: list[Any]) -> Any:
    reduce_op, factors = op.get_attr("reduce_op"), op.inputs[2]
    if reduce_op == _native.Adasum:
        raise NotImplementedError(_slopes.ADASUM_HAS_NO_GRADIENT)
    if reduce_op not in _slopes.NONLINEAR_OPS:
        return allreduce(call, upstream, reduce_op, factors)

    reduce = functools.partial(allreduce, call)
    math = _slopes.Arithmetic(reduce, tf.where, tf.equal, _cast_like, tf.ones_like, tf.zeros_like)
    scaled = [each * _cast_like(factors[0], each) for each in map(_widen, inputs)]
    slopes = _slopes.slopes(math, reduce_op, scaled)
    totals = reduce(list(map(_widen, upstream)), _native.Sum, factors)
    return [
        _cast_like(total * tf.math.conj(slope), like)
        for total, slope, like in zip_strict(totals, slopes, inputs)
    ]


def _cast_like(tensor: Any, like: Any) -> Any:
    return tf.cast(tensor, like.dtype)


def _widen(tensor: Any) -> Any:
    return tf.cast(tensor, tf.complex128 if tensor.dtype.is_complex else tf.float64)


def _reducescatter_gradients(op: Any, call: Call, _: list[Any], upstream: list[Any]) -> Any:
    factor = tf.reduce_prod(op.inputs[2])
    if op.get_attr("reduce_op") == _native.Sum:
        factor *= tf.cast(job_info(call.process_set_id).size, tf.float64)
    return allgather(call, [each * tf.cast(factor, each.dtype) for each in upstream])


def _broadcast_gradients(op: Any, call: Call, _: list[Any], upstream: list[Any]) -> Any:
    is_root = tf.equal(job_info(call.process_set_id).rank, op.get_attr("root_rank"))
    means = allreduce(call, upstream, _native.Average)
    return [tf.where(is_root, mean, tf.zeros_like(mean)) for mean in means]


def _allgather_gradients(op: Any, call: Call, inputs: list[Any], upstream: list[Any]) -> Any:
    means = allreduce(call, upstream, _native.Average)
    rank = tf.cast(job_info(call.process_set_id).rank, tf.int64)
    rows = [tf.shape(each, tf.int64)[0] for each in inputs]
    # Each row includes its rank, because joined ranks contribute no row.
    (table,) = allgather(call, [tf.stack([rank, *rows])[None]])
    starts = tf.reduce_sum(tf.where(table[:, :1] < rank, table, 0), axis=0)
    return [mean[starts[i + 1] : starts[i + 1] + rows[i]] for i, mean in enumerate(means)]


def _alltoall_gradient(op: Any, upstream: Any, _: Any) -> list[Any]:
    tensor = op.inputs[3]
    back, _ = alltoall(_call_of(op), _as_gradient_of(op.outputs[0], upstream), op.outputs[1])
    unsent = tf.zeros_like(tensor[tf.shape(back)[0] :])
    return [None, None, None, tf.concat([back, unsent], axis=0)]


def _finish_gradient(op: Any, *upstream: Any) -> list[Any]:
    """The gradient of RoundelReady does the reduction. The parameters come last."""
    parameters = [None] * len(op.get_attr("P"))
    return [*[None] * (len(op.inputs) - len(upstream) - len(parameters)), *upstream, *parameters]


tf.RegisterGradient("RoundelReady")(_group_gradient(_allreduce_gradients))
tf.RegisterGradient("RoundelFinish")(_finish_gradient)
tf.RegisterGradient("RoundelAllreduce")(_group_gradient(_allreduce_gradients))
tf.RegisterGradient("RoundelReducescatter")(_group_gradient(_reducescatter_gradients))
tf.RegisterGradient("RoundelBroadcast")(_group_gradient(_broadcast_gradients))
tf.RegisterGradient("RoundelAllgather")(_group_gradient(_allgather_gradients))
tf.RegisterGradient("RoundelAlltoall")(_alltoall_gradient)
for _name in ("RoundelBarrier", "RoundelJoin", "RoundelPlace", "RoundelRecv", "RoundelSend"):
    tf.no_gradient(_name)
