"""Re-exports `roundel.keras.elastic`, because Horovod has both module names."""

from roundel.keras.elastic import *  # noqa: F403
