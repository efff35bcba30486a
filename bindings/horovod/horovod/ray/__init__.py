import sys

from roundel.ray import *  # noqa: F403
from roundel.ray import ray_logger as ray_logger

sys.modules[f"{__name__}.ray_logger"] = ray_logger
