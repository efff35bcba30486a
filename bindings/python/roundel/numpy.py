"""Roundel's collectives on NumPy arrays."""

from roundel._collectives import Collectives as _Collectives
from roundel._numpy_adapter import Compression as Compression
from roundel._numpy_adapter import NumpyAdapter as _NumpyAdapter
from roundel._replicas import check_replicas as check_replicas
from roundel._shared import *  # noqa: F403
from roundel._store import Store as _Store
from roundel._waiting import join as join

store = _Store(_NumpyAdapter())

_collectives = _Collectives(_NumpyAdapter())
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
