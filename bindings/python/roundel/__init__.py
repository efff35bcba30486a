"""Collective operations for training on many processes.

Import the module for your framework: `roundel.torch`, `roundel.tensorflow`, `roundel.jax`,
`roundel.keras` or `roundel.numpy`.
"""

from roundel import _native
from roundel._run import run as run

__version__ = _native.version()
