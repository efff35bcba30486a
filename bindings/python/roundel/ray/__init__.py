"""Runs a job on Ray's actors, with the interface of `horovod.ray`."""

from roundel.ray import ray_logger
from roundel.ray._executor import RayExecutor

__all__ = ["RayExecutor", "ray_logger"]
