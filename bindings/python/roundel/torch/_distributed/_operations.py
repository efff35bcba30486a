"""Expresses each call of `torch.distributed` as one operation of the runtime.

Tensors keep their shapes where possible, so that the runtime can compare them across ranks.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from roundel import _native
from roundel._arguments import Reduction
from roundel.common.exceptions import MismatchError

Tensors: TypeAlias = list[Tensor]
Ranks: TypeAlias = Sequence[int]


class Operation(NamedTuple):
    """The arguments for `_native.run` or `_native.submit`, and how to deliver the result."""

    collective: int
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...] | None
    details: Any
    results: Tensors
    """The caller's tensors that receive the result."""
    finish: Callable[[tuple[Tensor, ...]], object] = len
    """Copies the runtime's outputs into `results` if they differ. `len` is a fast no-op."""


_SUM: Any = ReduceOp.SUM
_OPS = {
    ReduceOp.SUM: _native.Sum,
    ReduceOp.AVG: _native.Average,
    ReduceOp.MIN: _native.Min,
    ReduceOp.MAX: _native.Max,
    ReduceOp.PRODUCT: _native.Product,
}
_BOOL_OPS = _OPS | {
    ReduceOp.SUM: _native.Max,
    ReduceOp.BOR: _native.Max,
    ReduceOp.BAND: _native.Min,
}


def reduction(op: ReduceOp, tensors: Sequence[Tensor]) -> Reduction:
    dtype = tensors[0].dtype if tensors else None
    if op == _SUM and dtype is not torch.bool:  # Several times faster than the lookup.
        return (_native.Sum, 1.0, 1.0)
    kind = op.op
    if (code := (_BOOL_OPS if dtype is torch.bool else _OPS).get(kind)) is not None:
        return (code, 1.0, 1.0)
    if kind == ReduceOp.PREMUL_SUM:
        return (_native.Sum, float(op.factor), 1.0)
    raise NotImplementedError(f"roundel does not support ReduceOp.{kind.name} on {dtype}")


def in_place(collective: int, tensors: Tensors, details: Any) -> Operation:
    return Operation(collective, tuple(tensors), None, details, tensors)


def reduce(tensor: Tensor, op: ReduceOp, is_root: bool) -> Operation:
    outputs = None if is_root else (torch.empty_like(tensor),)
    return Operation(_native.ALLREDUCE, (tensor,), outputs, reduction(op, [tensor]), [tensor])


def send(tensor: Tensor, peer: int) -> Operation:
    return Operation(_native.SEND, (_readable(tensor),), None, peer, [tensor])


def all_gather(outputs: list[Tensors], inputs: Tensors, size: int) -> Operation:
    """`outputs[i][m]` gets member m's `inputs[i]`."""
    for parts, tensor in zip(outputs, inputs, strict=True):
        _check_parts("all_gather", parts, tensor, size)
    results = [part for parts in outputs for part in parts]

    def finish(gathered: tuple[Tensor, ...]) -> None:
        _copy_into(results, [row for stack in gathered for row in stack])

    return Operation(_native.ALLGATHER, tuple(map(_as_row, inputs)), None, None, results, finish)


def all_gather_single(outputs: Tensors, inputs: Tensors, size: int) -> Operation:
    for output, tensor in zip(outputs, inputs, strict=True):
        _check_whole("all_gather", output, tensor, size)
    rows = tuple(map(_as_row, inputs))
    return Operation(_native.ALLGATHER, rows, None, None, outputs, partial(_copy_into, outputs))


def gather(parts: Tensors, tensor: Tensor, root: int, rank: int, size: int) -> Operation:
    if rank == root:
        _check_parts("gather", parts, tensor, size)
    return _to_root(
        tensor, root, size, parts, lambda received: _copy_into(parts, received[0].unbind())
    )


def gather_single(output: Tensor, tensor: Tensor, root: int, rank: int, size: int) -> Operation:
    if rank != root:
        return _to_root(tensor, root, size, [], len)
    _check_whole("gather", output, tensor, size)
    return _to_root(tensor, root, size, [output], partial(_copy_first, output))


def _to_root(tensor: Tensor, root: int, size: int, results: Tensors, finish: Any) -> Operation:
    splits = tuple(int(member == root) for member in range(size))
    return Operation(_native.ALLTOALL, (_as_row(tensor),), None, splits, results, finish)


def scatter(output: Tensor, parts: Tensors, root: int, rank: int, size: int) -> Operation:
    if rank == root:
        _check_parts("scatter", parts, output, size)
    rows = _stack(parts) if rank == root else output.new_empty((0, *output.shape))
    splits = (int(rank == root),) * size
    finish = partial(_copy_first, output)
    return Operation(_native.ALLTOALL, (rows,), None, splits, [output], finish)


def reduce_scatter(output: Tensor, parts: Tensors, op: ReduceOp, rank: int, size: int) -> Operation:
    _check_parts("reduce_scatter", parts, output, size)
    return reduce_scatter_single([output], [_stack(parts)], op, rank, size)


def reduce_scatter_single(
    outputs: Tensors, inputs: Tensors, op: ReduceOp, rank: int, size: int
) -> Operation:
    stacks = []
    for output, tensor in zip(outputs, inputs, strict=True):
        _check_whole("reduce_scatter", tensor, output, size)
        stacks.append(_readable(tensor).reshape(size, *output.shape))
    details = reduction(op, inputs)
    # The runtime's reducescatter supports only Sum and Average, and cannot work in place.
    is_sum = details[0] in (_native.Sum, _native.Average)
    if is_sum and not any(map(_share_memory, outputs, inputs)):
        rows = tuple(output.detach()[None] for output in outputs)
        return Operation(_native.REDUCESCATTER, tuple(stacks), rows, details, outputs)
    scratch = tuple(torch.empty_like(stack[:1] if is_sum else stack) for stack in stacks)

    def finish(reduced: tuple[Tensor, ...]) -> None:
        _copy_into(outputs, [stack[0 if is_sum else rank] for stack in reduced])

    collective = _native.REDUCESCATTER if is_sum else _native.ALLREDUCE
    return Operation(collective, tuple(stacks), scratch, details, outputs, finish)


def all_to_all(outputs: Tensors, inputs: Tensors, ranks: Ranks) -> Operation:
    for tensors in (outputs, inputs):
        _check_count("all_to_all", tensors, len(ranks))
    flat = torch.cat([tensor.detach().reshape(-1) for tensor in inputs])
    expected = [output.numel() for output in outputs]

    def finish(received: tuple[Tensor, ...]) -> None:
        _check_received(received[1].tolist(), expected, ranks)
        _copy_into(outputs, received[0].split(expected))

    splits = tuple(tensor.numel() for tensor in inputs)
    return Operation(_native.ALLTOALL, (flat,), None, splits, outputs, finish)


def all_to_all_single(
    output: Tensor, tensor: Tensor, out_splits: list[int], in_splits: list[int], ranks: Ranks
) -> Operation:
    splits = _split_rows("input", tensor, in_splits, len(ranks))
    output_rows = _split_rows("output", output, out_splits, len(ranks))
    expected = [rows * output.shape[1:].numel() for rows in output_rows]
    row = tensor.shape[1:].numel()

    def finish(received: tuple[Tensor, ...]) -> None:
        _check_received([rows * row for rows in received[1].tolist()], expected, ranks)
        _copy_first(output, received)

    return Operation(_native.ALLTOALL, (_readable(tensor),), None, tuple(splits), [output], finish)


def _readable(tensor: Tensor) -> Tensor:
    return tensor.detach().resolve_conj().resolve_neg()


def _as_row(tensor: Tensor) -> Tensor:
    return _readable(tensor).unsqueeze(0)


def _stack(parts: Tensors) -> Tensor:
    return torch.stack([part.detach().reshape(parts[0].shape) for part in parts])


def _share_memory(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


def _copy_into(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copies without autograd noticing, as the runtime does, in any grad or inference mode."""
    with torch.inference_mode():
        for target, source in zip(targets, sources, strict=True):
            target.data.copy_(source.view(target.shape))


def _copy_first(target: Tensor, sources: Sequence[Tensor]) -> None:
    _copy_into([target], sources[:1])


def _describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)}"


def _check_count(call: str, parts: Tensors, size: int) -> None:
    if len(parts) != size:
        raise ValueError(f"{call}: the list has {len(parts)} tensors for a group of {size}")


def _check_parts(call: str, parts: Tensors, own: Tensor, size: int) -> None:
    _check_count(call, parts, size)
    for index, part in enumerate(parts):
        # Like Gloo, treat a scalar as a tensor of shape [1].
        if part.dtype != own.dtype or (part.shape or (1,)) != (own.shape or (1,)):
            raise ValueError(
                f"{call}: tensor {index} of the list is {_describe(part)}, but this rank's own is "
                f"{_describe(own)}; roundel does not support uneven lists"
            )


def _check_whole(call: str, whole: Tensor, part: Tensor, size: int) -> None:
    if whole.dtype != part.dtype or whole.numel() != size * part.numel():
        raise ValueError(f"{call}: {_describe(whole)} is not {size} times {_describe(part)}")


def _split_rows(side: str, tensor: Tensor, splits: list[int], size: int) -> list[int]:
    rows = splits or [len(tensor) // size] * size
    if len(rows) != size or sum(rows) != len(tensor):
        how = f"as {splits}" if splits else "equally"
        raise ValueError(
            f"all_to_all: the {side}'s {len(tensor)} rows do not split {how} among {size} ranks"
        )
    return rows


def _check_received(received: list[int], expected: list[int], ranks: Ranks) -> None:
    for rank, count, capacity in zip(ranks, received, expected, strict=True):
        if count != capacity:
            message = (
                f"all_to_all: rank {rank} sent {count} elements, where {capacity} were expected"
            )
            raise MismatchError(message, ranks=[rank])
