import sys

from roundel.torch import *  # noqa: F403
from roundel.torch import compression as compression
from roundel.torch import elastic as elastic
from roundel.torch import sync_batch_norm as sync_batch_norm

# Programs also import these names from the submodules that define them in Horovod.
mpi_ops = functions = optimizer = sys.modules[__name__]
for _name in ("compression", "elastic", "functions", "mpi_ops", "optimizer", "sync_batch_norm"):
    sys.modules[f"{__name__}.{_name}"] = globals()[_name]
for _name in ("sampler", "state"):
    sys.modules[f"{__name__}.elastic.{_name}"] = getattr(elastic, _name)
