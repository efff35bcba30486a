"""Roundel for TensorFlow, with the interface of `horovod.tensorflow`."""

# ruff: noqa: E402
from roundel._versions import require as _require

_require("tensorflow")

from roundel._basics import *  # noqa: F403
from roundel.tensorflow import elastic as elastic
from roundel.tensorflow._collectives import allgather as allgather
from roundel.tensorflow._collectives import allreduce as allreduce
from roundel.tensorflow._collectives import alltoall as alltoall
from roundel.tensorflow._collectives import barrier as barrier
from roundel.tensorflow._collectives import broadcast as broadcast
from roundel.tensorflow._collectives import grouped_allgather as grouped_allgather
from roundel.tensorflow._collectives import grouped_allreduce as grouped_allreduce
from roundel.tensorflow._collectives import grouped_reducescatter as grouped_reducescatter
from roundel.tensorflow._collectives import join as join
from roundel.tensorflow._collectives import local_rank_op as local_rank_op
from roundel.tensorflow._collectives import local_size_op as local_size_op
from roundel.tensorflow._collectives import process_set_included_op as process_set_included_op
from roundel.tensorflow._collectives import rank_op as rank_op
from roundel.tensorflow._collectives import recv as recv
from roundel.tensorflow._collectives import reducescatter as reducescatter
from roundel.tensorflow._collectives import send as send
from roundel.tensorflow._collectives import size_op as size_op
from roundel.tensorflow._objects import allgather_object as allgather_object
from roundel.tensorflow._objects import broadcast_object as broadcast_object
from roundel.tensorflow._objects import broadcast_object_fn as broadcast_object_fn
from roundel.tensorflow._objects import broadcast_seed as broadcast_seed
from roundel.tensorflow._objects import check_replicas as check_replicas
from roundel.tensorflow._objects import store as store
from roundel.tensorflow._objects import weighted_mean as weighted_mean
from roundel.tensorflow._optimizer import DistributedOptimizer as DistributedOptimizer
from roundel.tensorflow._tape import DistributedGradientTape as DistributedGradientTape
from roundel.tensorflow._tape import (
    PartialDistributedGradientTape as PartialDistributedGradientTape,
)
from roundel.tensorflow._variables import (
    BroadcastGlobalVariablesHook as BroadcastGlobalVariablesHook,
)
from roundel.tensorflow._variables import broadcast_ as broadcast_
from roundel.tensorflow._variables import broadcast_global_variables as broadcast_global_variables
from roundel.tensorflow._variables import broadcast_variables as broadcast_variables
from roundel.tensorflow.compression import Compression as Compression
from roundel.tensorflow.sync_batch_norm import SyncBatchNormalization as SyncBatchNormalization
