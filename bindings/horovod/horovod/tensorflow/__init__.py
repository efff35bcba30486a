import sys

from roundel.tensorflow import *  # noqa: F403
from roundel.tensorflow import compression as compression
from roundel.tensorflow import elastic as elastic
from roundel.tensorflow import sync_batch_norm as sync_batch_norm

# Programs also import these names from the submodules that define them in Horovod.
mpi_ops = functions = sys.modules[__name__]
for _name in ("compression", "elastic", "functions", "mpi_ops", "sync_batch_norm"):
    sys.modules[f"{__name__}.{_name}"] = globals()[_name]

# If roundel.tensorflow.keras is loaded, the star import binds it here and hides our subpackage.
globals().pop("keras", None)
