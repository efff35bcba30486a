"""Keeps the ranks' models identical after a join, and detects models that differ."""

from __future__ import annotations

from typing import Any

import torch

from roundel import _info, _replicas, _waiting
from roundel._process_sets import ProcessSet, global_process_set
from roundel.torch._state import broadcast_tree, has_state, load_replica_state, replica_state


def _summarize(tensor: torch.Tensor) -> str:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"expected a torch.Tensor, not {type(tensor).__name__}")
    dense = tensor.detach().to_dense().resolve_conj().resolve_neg().cpu()
    memory = dense.contiguous().view(-1).view(torch.uint8).numpy()
    return _replicas.summarize(str(tensor.dtype), tensor.shape, memory)


def check_replicas(
    model_or_tensors: Any,
    process_set: ProcessSet = global_process_set,
    timeout: float | None = None,
) -> None:
    """Checks that all members hold the same values.

    Args:
        model_or_tensors: A tensor, a dict or list of tensors, or a module. Only a module's
            parameters are compared, because buffers such as batch statistics may legitimately
            differ.

    Raises:
        MismatchError: On all members. It names the first tensor that differs, and the ranks.
    """
    if isinstance(model_or_tensors, torch.nn.Module):
        model_or_tensors = dict(model_or_tensors.named_parameters())
    _replicas.compare(model_or_tensors, _summarize, process_set, timeout)


def join(
    device: int = -1,
    process_set: ProcessSet = global_process_set,
    timeout: float | None = None,
    **replicas: Any,
) -> int:
    """Lets the other ranks' collectives proceed without this rank, until all ranks have joined.

    Call it when this rank runs out of data. It returns the rank that joined last, which took every
    step. That rank's `state_dict` is then loaded into each of `replicas`, as in `join(model=model,
    optimizer=optimizer)`.
    """
    if invalid := [name for name, each in replicas.items() if not has_state(each)]:
        raise TypeError(
            f"join cannot make {invalid[0]} the same on all ranks: it has no state_dict"
        )
    last = _waiting.join(device, process_set, timeout)
    if replicas:
        is_last = _info.rank() == last
        own = {name: replica_state(each) for name, each in replicas.items()} if is_last else None
        states = broadcast_tree(own, last, "state after join", process_set, timeout)
        for name, each in () if is_last else replicas.items():
            load_replica_state(each, states[name])
    return last
