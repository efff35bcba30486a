"""Runs a job in the tasks of a Spark barrier stage, with the interface of `horovod.spark.run`."""

from roundel.spark._driver import run
from roundel.spark._task import get_available_devices

__all__ = ["get_available_devices", "run"]
