"""The driver's end of `ray_logger`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import ray
from ray.util.queue import Queue
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


class Logs:
    """Passes what the workers log to the callbacks, on the driver's thread."""

    def __init__(self, callbacks: Sequence[Callable[[Any], object]] | None) -> None:
        self._callbacks = list(callbacks or ())
        self.queue: Any = None
        if self._callbacks:
            # On the driver's node, because an elastic job may lose any other.
            node = ray.get_runtime_context().get_node_id()
            here = NodeAffinitySchedulingStrategy(node, soft=True)
            self.queue = Queue(actor_options={"num_cpus": 0, "scheduling_strategy": here})

    def __enter__(self) -> Logs:
        return self

    def __exit__(self, *_: object) -> None:
        if self.queue is not None:
            self.queue.shutdown(force=True)

    def deliver(self) -> None:
        if self.queue is None:
            return
        for value in self.queue.get_nowait_batch(self.queue.qsize()):
            for callback in self._callbacks:
                callback(value)
