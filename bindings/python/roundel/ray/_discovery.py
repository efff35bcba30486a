"""Counts the workers that fit the nodes of Ray's cluster."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any, Protocol

import ray


class Discovery(Protocol):
    def find_available_hosts_and_slots(self) -> Mapping[str, int]: ...


class RayHostDiscovery:
    """Lists all of Ray's nodes. Subclass it to choose the nodes of an elastic job.

    Args:
        use_gpu: Whether a slot needs GPUs.
        cpus_per_slot: The CPUs of a slot.
        gpus_per_slot: Its GPUs.
    """

    def __init__(
        self, use_gpu: bool = False, cpus_per_slot: float = 1, gpus_per_slot: float = 1
    ) -> None:
        self.use_gpu, self.cpus_per_slot, self.gpus_per_slot = use_gpu, cpus_per_slot, gpus_per_slot

    def find_available_hosts_and_slots(self) -> dict[str, int]:
        """Returns the number of slots at each node's IP address."""
        needs = {"CPU": self.cpus_per_slot, "GPU": self.gpus_per_slot if self.use_gpu else 0}
        slots: Counter[str] = Counter()
        for node in live_nodes():
            slots[node["NodeManagerAddress"]] += slots_in(node["Resources"], needs)
        return dict(+slots)


def live_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def slots_in(resources: Mapping[str, float], needs: Mapping[str, float]) -> int:
    """Rounds as Ray does, which counts resources in units of 0.0001."""
    shares = (resources.get(name, 0) / amount for name, amount in needs.items() if amount)
    return int(round(min(shares), 4))
