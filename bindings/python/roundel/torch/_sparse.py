"""Reduces sparse tensors, by gathering their entries or by way of a dense tensor."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from roundel import _native
from roundel._process_sets import ProcessSet, global_process_set
from roundel._waiting import synchronize
from roundel.torch._autograd import collectives

# Any timeout, even an infinite one, makes the host wait for the GPU. Otherwise a late failure would
# leave garbage indices, and a kernel that used them would break the CUDA context.
WAIT_ON_HOST = math.inf


def sparse_allreduce_async(
    tensor: torch.Tensor, name: str | None, op: int, process_set: ProcessSet = global_process_set
) -> Callable[[], torch.Tensor]:
    """Starts the `Sum` or `Average` of a sparse COO tensor.

    Returns:
        A function that waits for the result, which holds all members' entries, not coalesced.
    """
    handle = gather_entries_async(tensor, name, op, process_set)
    return lambda: from_entries(synchronize(handle, WAIT_ON_HOST), tensor, op, process_set)


def gather_entries_async(
    tensor: torch.Tensor, name: str | None, op: int, members: ProcessSet
) -> int:
    if not isinstance(tensor, torch.Tensor) or not tensor.is_sparse:
        raise ValueError(f"{name or 'tensor'} must be a sparse COO tensor")
    if op not in (_native.Sum, _native.Average):
        raise ValueError(f"{name or 'tensor'} is sparse, so op must be Sum or Average, not {op!r}")
    # This tensor is empty. Gathering it makes the runtime check that the ranks' shapes match.
    shape_check = torch.empty((0, *tensor.shape), device=tensor.device)
    parts = [tensor._indices().T, tensor._values(), shape_check]
    return collectives.grouped_allgather_async(parts, name, members)


def from_entries(
    gathered: tuple[torch.Tensor, ...], like: torch.Tensor, op: int, members: ProcessSet
) -> torch.Tensor:
    indices, values, _ = gathered
    if op == _native.Average:
        values = (values / len(members.ranks)).to(like.dtype)
    return torch.sparse_coo_tensor(
        indices.T.contiguous(), values, like.shape, device=like.device, check_invariants=False
    )


def to_marked_dense(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a coalesced tensor as a dense one that has -0.0 where there is no entry.

    A sum is -0.0 only if all its terms are, so it still tells which entries any rank had.
    `SparseAdam` needs that, because it also updates an entry whose gradient is zero.
    """
    dense = torch.full(tensor.shape, -0.0, dtype=tensor.dtype, device=tensor.device)
    return dense.index_put_(tuple(tensor.indices()), tensor.values() + 0.0)


def from_marked_dense(dense: torch.Tensor, sparse_dimensions: int) -> torch.Tensor:
    has_entry = (dense != 0) | ~dense.signbit()
    indices = has_entry.unsqueeze(-1).flatten(sparse_dimensions).any(-1).nonzero().T.contiguous()
    return torch.sparse_coo_tensor(
        indices, dense[tuple(indices)], dense.shape, device=dense.device, check_invariants=False
    )
