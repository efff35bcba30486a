"""Roundel for JAX: collectives on pytrees, eagerly and under `jit` and `grad`."""

# ruff: noqa: E402
from roundel._versions import require as _require

_require("jax")

from roundel import _objects, _process_sets, _waiting
from roundel._basics import *  # noqa: F403
from roundel.jax import _order
from roundel.jax import elastic as elastic
from roundel.jax._collectives import allgather as allgather
from roundel.jax._collectives import allreduce as allreduce
from roundel.jax._collectives import alltoall as alltoall
from roundel.jax._collectives import barrier as barrier
from roundel.jax._collectives import broadcast as broadcast
from roundel.jax._collectives import broadcast_parameters as broadcast_parameters
from roundel.jax._collectives import check_replicas as check_replicas
from roundel.jax._collectives import recv as recv
from roundel.jax._collectives import reducescatter as reducescatter
from roundel.jax._collectives import send as send
from roundel.jax._eager import store as store
from roundel.jax._optimizer import DistributedOptimizer as DistributedOptimizer
from roundel.jax._order import synchronized as synchronized
from roundel.jax.compression import Compression as Compression

reset = _order.reset
shutdown = _order.shutdown

add_process_set = _order.in_program_order(_process_sets.add_process_set)
remove_process_set = _order.in_program_order(_process_sets.remove_process_set)
allgather_object = _order.in_program_order(_objects.allgather_object)
broadcast_object = _order.in_program_order(_objects.broadcast_object)
broadcast_seed = _order.in_program_order(_objects.broadcast_seed)
join = _order.in_program_order(_waiting.join)
weighted_mean = _order.in_program_order(_objects.weighted_mean)
