"""Re-exports `roundel.keras.callbacks`, because Horovod has both module names."""

from roundel.keras.callbacks import *  # noqa: F403
