"""Sends values from the workers to the `callbacks` of `RayExecutor.run` or `execute`."""

from typing import Any

__all__ = ["log"]

_queue: Any = None
"""Ray's queue to the driver, during a call that has callbacks."""


def log(info_dict: Any) -> None:
    """Passes a picklable value to each callback on the driver. Does nothing if there are none."""
    if _queue is not None:
        _queue.put(info_dict)
