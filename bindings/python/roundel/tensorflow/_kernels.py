"""The collectives on dense tensors, and their gradients. The linear ones have Horovod's."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from roundel import _native, _slopes
from roundel._compat import zip_strict
from roundel.tensorflow import _compiled
from roundel.tensorflow._call import Call
from roundel.tensorflow._launch import collective, job_info
from roundel.tensorflow._xla import begin_gradient, identity_with_gradient, is_compiling


class _Group(NamedTuple):
    """What the gradient of a collective on a list of tensors depends on, beside those tensors."""

    call: Call
    factors: Any  # Only of a reduction.
    attribute: Callable[[str], Any]


def run_group(
    kind: str,
    call: Call,
    tensors: Sequence[Any],
    *details: Any,
    likes: Any = None,
    **attributes: Any,
) -> Any:
    """`likes` have the shapes of the results, if the caller knows them. Only XLA needs that."""
    tensors = [tf.convert_to_tensor(tensor) for tensor in tensors]
    if not tensors:
        return []
    if is_compiling():
        outputs = _compiled.collective(kind, call, tensors, *details, likes=likes, **attributes)
        return differentiable(kind, call, tensors, outputs, *details, **attributes)
    return list(collective(kind, call, tensors[0], *details, tensors, **attributes))


def differentiable(
    kind: str,
    call: Call,
    inputs: list[Any],
    outputs: list[Any],
    factors: Any = (1.0, 1.0),
    reduce_op: int = 0,
    root_rank: int = 0,
) -> list[Any]:
    """Gives the outputs of a custom call the gradient of the collective that it runs."""
    details = [
        tf.constant([call.process_set_id, reduce_op, root_rank], tf.int64),
        *(tf.convert_to_tensor(each, tf.float64) for each in (call.seconds, factors)),
    ]
    name = f"RoundelCompiled{kind.title()}"
    return identity_with_gradient(name, [*details, *inputs, *outputs])[-len(outputs) :]


def allreduce(call: Call, tensors: Sequence[Any], op: int, factors: Any = (1.0, 1.0)) -> Any:
    return run_group("allreduce", call, tensors, factors, reduce_op=op)


def allgather(call: Call, tensors: Sequence[Any]) -> Any:
    return run_group("allgather", call, tensors)


def broadcast(call: Call, tensors: Sequence[Any], root_rank: int) -> Any:
    return run_group("broadcast", call, tensors, root_rank=root_rank)


def alltoall(call: Call, tensor: Any, splits: Any) -> Any:
    """Returns the output and the received splits. `splits` is int64, and empty for equal parts."""
    tensor = tf.convert_to_tensor(tensor)
    if is_compiling():
        rows = _compiled.rows_for_alltoall(call, tensor, splits)
        return run_group("alltoall", call, [rows])[0], _compiled.equal_splits(call, rows)
    return collective("alltoall", call, tensor, splits, tensor)


def send_or_recv(kind: str, call: Call, tensor: Any, peer: int) -> Any:
    tensor = tf.convert_to_tensor(tensor)
    if not is_compiling():
        return collective(kind, call, tensor, tensor, peer=peer)
    if kind == "send":
        return _compiled.without_result(kind, call, [tf.stop_gradient(tensor)], peer)
    return _compiled.collective(kind, call, [tf.stop_gradient(tensor)], root_rank=peer)[0]


def _gradients(
    kind: str, group: _Group, inputs: Sequence[Any], outputs: Sequence[Any], upstream: Sequence[Any]
) -> list[Any]:
    # Select by dtype, on which all ranks agree. They may want different gradients.
    floats = [i for i, each in enumerate(inputs) if each.dtype.is_floating or each.dtype.is_complex]
    dense = [_as_gradient_of(outputs[i], upstream[i]) for i in floats]
    computed = _GRADIENTS[kind](group, [inputs[i] for i in floats], dense)
    results = dict(zip_strict(floats, computed))
    return [results.get(index) for index in range(len(inputs))]


def _op_gradients(kind: str, op: Any, *upstream: Any) -> list[Any]:
    first = len(op.inputs) - len(upstream)
    group = _Group(_call_of(op), op.inputs[2], op.get_attr)
    return [None] * first + _gradients(kind, group, op.inputs[first:], op.outputs, upstream)


def _compiled_gradients(kind: str, op: Any, *upstream: Any) -> list[Any]:
    """The op is that of `differentiable`."""
    attributes, timeout, factors, *tensors = op.inputs
    begin_gradient(attributes.graph)
    process_set_id, reduce_op, root_rank = tf.get_static_value(attributes).tolist()
    # The label keeps a rank in eager mode, which orders gradients otherwise, from pairing with it.
    call = Call(process_set_id, timeout=_here(timeout), label="compiled gradient")
    group = _Group(call, _here(factors), {"reduce_op": reduce_op, "root_rank": root_rank}.get)
    count = len(tensors) // 2
    gradients = _gradients(kind, group, tensors[:count], tensors[count:], upstream[-count:])
    return [None, None, None, *gradients, *[None] * count]


def _here(tensor: Any) -> Any:
    """Repeats a constant in the graph being built, where it would otherwise be an argument."""
    known = tf.get_static_value(tensor)
    return tensor if known is None else tf.constant(known)


def _as_gradient_of(output: Any, upstream: Any) -> Any:
    """A tape passes its `output_gradients` on as they are, even if their dtype is another."""
    if upstream is None:
        return tf.zeros_like(output)
    return tf.cast(tf.convert_to_tensor(upstream), output.dtype)


def _call_of(op: Any) -> Call:
    return Call(op.get_attr("process_set"), timeout=op.inputs[1])


def _allreduce_gradients(group: _Group, inputs: list[Any], upstream: list[Any]) -> Any:
    reduce_op, factors = group.attribute("reduce_op"), group.factors
    if reduce_op == _native.Adasum:
        raise NotImplementedError(_slopes.ADASUM_HAS_NO_GRADIENT)
    if reduce_op not in _slopes.NONLINEAR_OPS:
        return allreduce(group.call, upstream, reduce_op, factors)

    reduce = functools.partial(allreduce, group.call)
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


def _reducescatter_gradients(group: _Group, inputs: list[Any], upstream: list[Any]) -> Any:
    factor = tf.reduce_prod(group.factors)
    if group.attribute("reduce_op") == _native.Sum:
        factor *= tf.cast(job_info(group.call.process_set_id).size, tf.float64)
    scaled = [each * tf.cast(factor, each.dtype) for each in upstream]
    return run_group("allgather", group.call, scaled, likes=inputs)


def _broadcast_gradients(group: _Group, _: list[Any], upstream: list[Any]) -> Any:
    is_root = tf.equal(job_info(group.call.process_set_id).rank, group.attribute("root_rank"))
    means = allreduce(group.call, upstream, _native.Average)
    return [tf.where(is_root, mean, tf.zeros_like(mean)) for mean in means]


def _allgather_gradients(group: _Group, inputs: list[Any], upstream: list[Any]) -> Any:
    means = allreduce(group.call, upstream, _native.Average)
    rank = tf.cast(job_info(group.call.process_set_id).rank, tf.int64)
    rows = [tf.shape(each, tf.int64)[0] for each in inputs]
    # Each row includes its rank, because joined ranks contribute no row.
    (table,) = allgather(group.call, [tf.stack([rank, *rows])[None]])
    starts = tf.reduce_sum(tf.where(table[:, :1] < rank, table, 0), axis=0)
    return [_rows_like(mean, starts[i + 1], inputs[i]) for i, mean in enumerate(means)]


def _rows_like(tensor: Any, first_row: Any, like: Any) -> Any:
    """Unlike indexing, this has a shape that XLA knows before it knows `first_row`."""
    shape = tf.shape(like, tf.int64)
    return tf.slice(tensor, tf.concat([[first_row], tf.zeros_like(shape[1:])], 0), shape)


def _equal_alltoall_gradients(group: _Group, _: list[Any], upstream: list[Any]) -> Any:
    return run_group("alltoall", group.call, upstream)


def _alltoall_gradient(op: Any, upstream: Any, _: Any) -> list[Any]:
    tensor = op.inputs[3]
    back, _ = alltoall(_call_of(op), _as_gradient_of(op.outputs[0], upstream), op.outputs[1])
    unsent = tf.zeros_like(tensor[tf.shape(back)[0] :])
    return [None, None, None, tf.concat([back, unsent], axis=0)]


def _finish_gradient(op: Any, *upstream: Any) -> list[Any]:
    """The gradient of RoundelReady does the reduction. The parameters come last."""
    parameters = [None] * len(op.get_attr("P"))
    return [*[None] * (len(op.inputs) - len(upstream) - len(parameters)), *upstream, *parameters]


_GRADIENTS = {
    "allreduce": _allreduce_gradients,
    "reducescatter": _reducescatter_gradients,
    "broadcast": _broadcast_gradients,
    "allgather": _allgather_gradients,
    "alltoall": _equal_alltoall_gradients,
}

for _kind in _GRADIENTS:
    _function = functools.partial(_compiled_gradients, _kind)
    tf.RegisterGradient(f"RoundelCompiled{_kind.title()}")(_function)
for _kind in ("allreduce", "reducescatter", "broadcast", "allgather"):
    tf.RegisterGradient(f"Roundel{_kind.title()}")(functools.partial(_op_gradients, _kind))
tf.RegisterGradient("RoundelReady")(functools.partial(_op_gradients, "allreduce"))
tf.RegisterGradient("RoundelFinish")(_finish_gradient)
tf.RegisterGradient("RoundelAlltoall")(_alltoall_gradient)
for _name in ("RoundelBarrier", "RoundelJoin", "RoundelPlace", "RoundelRecv", "RoundelSend"):
    tf.no_gradient(_name)
