"""PyTorch's reduce ops, and the reductions that the runtime does not do by itself."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from roundel import _native
from roundel._arguments import Reduction
from roundel._compat import zip_strict
from roundel.torch._adapter import extent
from roundel.torch._distributed._communicator import Communicator

_SUM: Any = ReduceOp.SUM
_PLAIN_SUM = (_native.Sum, 1.0, 1.0)
_OPS = {
    ReduceOp.SUM: _native.Sum,
    ReduceOp.AVG: _native.Average,
    ReduceOp.MIN: _native.Min,
    ReduceOp.MAX: _native.Max,
    ReduceOp.PRODUCT: _native.Product,
    ReduceOp.BAND: _native.BIT_AND,
    ReduceOp.BOR: _native.BIT_OR,
    ReduceOp.BXOR: _native.BIT_XOR,
}
# NCCL has Min and Max, but no bitwise ops.
_BOOL_OPS = _OPS | {
    ReduceOp.SUM: _native.Max,
    ReduceOp.BOR: _native.Max,
    ReduceOp.BAND: _native.Min,
}
_LOCAL_OPS: dict[int, Callable[[Tensor, Tensor], Tensor]] = {
    _native.Sum: torch.add,
    _native.Average: torch.add,
    _native.Min: torch.minimum,
    _native.Max: torch.maximum,
    _native.Product: torch.mul,
    _native.BIT_AND: torch.bitwise_and,
    _native.BIT_OR: torch.bitwise_or,
    _native.BIT_XOR: torch.bitwise_xor,
}


def to_reduction(op: Any, tensor: Tensor) -> Reduction:
    is_bool = tensor.dtype is torch.bool
    if op == _SUM and not is_bool:  # Several times faster than the lookup.
        return _PLAIN_SUM
    kind = getattr(op, "op", op)
    if kind == ReduceOp.PREMUL_SUM:
        _, factor = op.__getstate__()
        return (_native.Sum, float(factor), 1.0)
    return ((_BOOL_OPS if is_bool else _OPS)[kind], 1.0, 1.0)


def allreduce_list(
    communicator: Communicator, tensors: list[Tensor], op: Any, timeout: float
) -> None:
    """Like Gloo, reduces over all ranks' tensors, and gives each of them the result."""
    if any((each.dtype, each.shape) != (tensors[0].dtype, tensors[0].shape) for each in tensors):
        raise ValueError("the tensors of one allreduce must be alike; use all_reduce_coalesced")
    code, prescale, _ = to_reduction(op, tensors[0])
    postscale = 1 / len(tensors) if code == _native.Average else 1.0
    communicator.finish_earlier()
    with torch.inference_mode():
        total = functools.reduce(_LOCAL_OPS[code], tensors)
        communicator.run(_native.ALLREDUCE, (total,), None, (code, prescale, postscale), timeout)
        for each in tensors:
            each.data.copy_(total)


def may_overlap(tensors: list[Tensor]) -> bool:
    extents = sorted(extent(each) for each in tensors if each.numel() and not each.is_sparse)
    return any(start < end for (_, end), (start, _) in zip(extents, extents[1:]))


def allreduce_copies(
    communicator: Communicator, tensors: list[Tensor], details: Reduction, timeout: float
) -> None:
    """In place, an element that two tensors share would be reduced twice."""
    communicator.finish_earlier()
    with torch.inference_mode():
        copies = tuple(each.clone() for each in tensors)
        communicator.run(_native.ALLREDUCE, copies, None, details, timeout)
        for each, result in zip_strict(tensors, copies):
            each.data.copy_(result)


def allreduce_sparse(communicator: Communicator, tensor: Tensor, op: Any, timeout: float) -> None:
    """Blocks, because the size of the result depends on the other ranks' tensors."""
    code, prescale, _ = to_reduction(op, tensor)
    if code not in (_native.Sum, _native.Average):
        raise ValueError("the op of a sparse all_reduce must be SUM or AVG")
    scale = prescale / communicator.size if code == _native.Average else prescale
    own = tensor.detach().coalesce()
    # This tensor is empty. Gathering it makes the runtime check that the ranks' shapes match.
    shape_check = torch.empty((0, *own.shape), device=own.device)
    parts = own.indices().T, own.values(), shape_check
    indices, values, _ = communicator.run(_native.ALLGATHER, parts, None, None, timeout)
    values = values if scale == 1 else (values * scale).to(values.dtype)
    total = torch.sparse_coo_tensor(indices.T, values, own.shape, check_invariants=False)
    with torch.no_grad():
        tensor.copy_(total.coalesce())
