"""Roundel for Keras, with the interface of `horovod.keras`."""

from __future__ import annotations

from typing import Any as _Any

from roundel import _compression, _native, _policy, _process_sets, _replicas
from roundel._basics import *  # noqa: F403
from roundel.keras import _optimizer
from roundel.keras import callbacks as callbacks
from roundel.keras import elastic as elastic
from roundel.keras._collectives import allgather as allgather
from roundel.keras._collectives import allreduce as allreduce
from roundel.keras._collectives import broadcast as broadcast
from roundel.keras._collectives import broadcast_global_variables as broadcast_global_variables
from roundel.keras._collectives import recv as recv
from roundel.keras._collectives import reducescatter as reducescatter
from roundel.keras._collectives import send as send
from roundel.keras._loader import backend as _backend
from roundel.keras._optimizer import PartialDistributedOptimizer as PartialDistributedOptimizer
from roundel.keras._optimizer import load_model as load_model

Compression = _backend.binding.Compression
allgather_object = _backend.binding.allgather_object
barrier = _backend.binding.barrier
broadcast_object = _backend.binding.broadcast_object
broadcast_seed = _backend.binding.broadcast_seed
check_replicas = _backend.with_binding_errors(_replicas.check_replicas)
join = _backend.binding.join
store = _backend.binding.store
weighted_mean = _backend.binding.weighted_mean


def DistributedOptimizer(  # noqa: N802 - Horovod's name.
    optimizer: _Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: type[_compression.Compressor] = _compression.NoneCompressor,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = _native.Average,
    num_groups: int = 0,
    groups: _policy.Groups = None,
    *,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    process_set: _process_sets.ProcessSet = _process_sets.global_process_set,
    scale_local_gradients: bool = True,
) -> _Any:
    """Returns an optimizer that reduces gradients before it checks, clips and applies them."""
    return _optimizer.DistributedOptimizer(**locals())
