"""Runs a job on Ray's actors, with the interface of `horovod.ray`."""

# ruff: noqa: E402
from roundel._versions import require as _require

_require("ray")

from roundel.ray import ray_logger
from roundel.ray._discovery import RayHostDiscovery
from roundel.ray._elastic_executor import ElasticRayExecutor
from roundel.ray._executor import RayExecutor

__all__ = ["ElasticRayExecutor", "RayExecutor", "RayHostDiscovery", "ray_logger"]
