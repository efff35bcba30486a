"""Re-exports Roundel under Horovod's module names."""

from roundel import run as run

__version__ = "0.28.1"  # The Horovod release whose interface this is. Programs compare it.
