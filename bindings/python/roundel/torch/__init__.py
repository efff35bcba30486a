"""Roundel for PyTorch, with the interface of `horovod.torch`."""

# ruff: noqa: E402
from roundel._versions import require as _require

_require("torch")

from roundel._shared import *  # noqa: F403
from roundel._store import Store as _Store
from roundel.torch import _distributed
from roundel.torch import elastic as elastic
from roundel.torch._adapter import TorchAdapter as _TorchAdapter
from roundel.torch._checkpoint import load_checkpoint as load_checkpoint
from roundel.torch._checkpoint import save_checkpoint as save_checkpoint
from roundel.torch._ddp_guard import guard_ddp as guard_ddp
from roundel.torch._optimizer import DistributedOptimizer as DistributedOptimizer
from roundel.torch._replicas import check_replicas as check_replicas
from roundel.torch._replicas import join as join
from roundel.torch._sampler import ShardSampler as ShardSampler
from roundel.torch._sparse import sparse_allreduce_async as sparse_allreduce_async
from roundel.torch._state import broadcast_optimizer_state as broadcast_optimizer_state
from roundel.torch._state import broadcast_parameters as broadcast_parameters
from roundel.torch._traceable import collectives as _collectives
from roundel.torch.compression import Compression as Compression
from roundel.torch.sync_batch_norm import SyncBatchNorm as SyncBatchNorm

if not _distributed.HAS_PYTHON_BACKENDS:
    _distributed.register()

store = _Store(_TorchAdapter())

allreduce = _collectives.allreduce
allreduce_ = _collectives.allreduce_
allreduce_async = _collectives.allreduce_async
allreduce_async_ = _collectives.allreduce_async_
grouped_allreduce = _collectives.grouped_allreduce
grouped_allreduce_ = _collectives.grouped_allreduce_
grouped_allreduce_async = _collectives.grouped_allreduce_async
grouped_allreduce_async_ = _collectives.grouped_allreduce_async_
allgather = _collectives.allgather
allgather_async = _collectives.allgather_async
grouped_allgather = _collectives.grouped_allgather
grouped_allgather_async = _collectives.grouped_allgather_async
broadcast = _collectives.broadcast
broadcast_ = _collectives.broadcast_
broadcast_async = _collectives.broadcast_async
broadcast_async_ = _collectives.broadcast_async_
alltoall = _collectives.alltoall
alltoall_async = _collectives.alltoall_async
reducescatter = _collectives.reducescatter
reducescatter_async = _collectives.reducescatter_async
grouped_reducescatter = _collectives.grouped_reducescatter
grouped_reducescatter_async = _collectives.grouped_reducescatter_async
send = _collectives.send
send_async = _collectives.send_async
recv = _collectives.recv
recv_async = _collectives.recv_async
_distributed.prepare_for_elastic_job()
