"""Roundel for Keras, with the interface of `horovod.tensorflow.keras`."""

from roundel.keras import *  # noqa: F403
from roundel.keras._optimizer import (  # type: ignore[assignment]
    DistributedOptimizer as DistributedOptimizer,
)
