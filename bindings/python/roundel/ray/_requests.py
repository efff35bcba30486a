"""Decides how many actors an elastic job asks Ray for, and on which nodes."""

from __future__ import annotations

import math
import time
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import ray

from roundel._versions import release_of
from roundel.ray._discovery import Discovery, live_nodes, slots_in
from roundel.ray._settings import Limits, Settings
from roundel.ray._worker import ElasticWorker

_COUNT_SECONDS = 1.0
"""How often the cluster's nodes are counted."""
_RETRY_SECONDS = 5.0
_NODE_LABEL = "ray.io/node-id"


class _Request(NamedTuple):
    actor: Any
    node: str | None
    """None if Ray chooses."""


class Requests:
    """The actors that have no worker yet. Ray may still be looking for their nodes.

    With a `discovery`, they fill the slots that it lists. Otherwise Ray places as many as fit.
    """

    def __init__(
        self,
        settings: Settings,
        resources: Mapping[str, float],
        limits: Limits,
        discovery: Discovery | None,
    ) -> None:
        if release_of(ray.__version__) < (2, 49):  # It needs label selectors.
            raise RuntimeError(f"an elastic job needs Ray 2.49 or later, not {ray.__version__}")
        self._settings, self._resources = settings, resources
        self._limits, self._discovery = limits, discovery
        self._actor = ray.remote(
            num_cpus=resources["CPU"],
            num_gpus=resources["GPU"],
            max_concurrency=ElasticWorker.THREADS,
        )(ElasticWorker)
        self.pending: dict[Any, _Request] = {}
        """By the call that returns the actor's location."""
        self._slots: Counter[str] = Counter()
        """Of each node, at the latest count."""
        self._banned: set[str] = set()
        self._next_count = self._last_request = -math.inf

    def update(self, running: Sequence[str], banned: set[str]) -> None:
        """`running` has the node of each worker. Those on `banned` nodes may stay."""
        if banned != self._banned:
            self.cancel()
            self._banned, self._next_count = banned, -math.inf
        if time.monotonic() < self._next_count:
            return
        self._next_count = time.monotonic() + _COUNT_SECONDS
        if self._discovery is None:
            nodes = self._fill_cluster(running)
        else:
            nodes = self._fill_listed_slots(self._discovery, running)
        if self._limits.max_workers is not None:
            staying = sum(self.allows(running))
            del nodes[max(self._limits.max_workers - staying - len(self.pending), 0) :]
        elsewhere = {_NODE_LABEL: f"!in({','.join(banned)})"} if banned else {}
        for node in nodes:
            selector = {_NODE_LABEL: node} if node else elsewhere
            actor = self._actor.options(label_selector=selector).remote()
            self.pending[actor.locate.remote(self._settings.interfaces)] = _Request(actor, node)
            self._last_request = time.monotonic()

    def _fill_cluster(self, running: Sequence[str]) -> list[str | None]:
        """An autoscaler adds a node for a request that waits, so only `min_workers` may wait."""
        counts = {n["NodeID"]: slots_in(n["Resources"], self._resources) for n in live_nodes()}
        self._slots = Counter(counts)
        room = sum(self._room(running).values()) - len(self.pending)
        free = slots_in(ray.available_resources(), self._resources)
        missing = self._limits.min_workers - len(running) - len(self.pending)
        return [None] * max(min(room, free), missing)

    def _fill_listed_slots(self, discovery: Discovery, running: Sequence[str]) -> list[str | None]:
        try:
            listed = dict(discovery.find_available_hosts_and_slots())
        except Exception as error:
            if not running:
                raise
            warnings.warn(f"the discovery raised {error!r}, so the nodes stay", stacklevel=1)
            return []
        self._slots = Counter()
        for node in live_nodes():
            by_name = listed.pop(node["NodeManagerHostname"], 0)
            self._slots[node["NodeID"]] = listed.pop(node["NodeManagerAddress"], by_name)
        for host in listed:
            warnings.warn(f"the discovery lists {host}, where Ray has no node", stacklevel=1)
        room = self._room(running)
        for call, request in list(self.pending.items()):
            if request.node and room[request.node] > 0:
                room[request.node] -= 1
            else:
                ray.kill(self.pending.pop(call).actor)
        return list(room.elements())

    def _room(self, running: Sequence[str]) -> Counter[str]:
        usable = {node: count for node, count in self._slots.items() if node not in self._banned}
        return Counter(usable) - Counter(running)

    def allows(self, running: Sequence[str]) -> list[bool]:
        """Returns for each worker whether it may stay, because the discovery lists its slot."""
        left, staying = self._slots.copy(), 0
        verdicts = []
        for node in running:
            left[node] -= 1
            has_slot = self._discovery is None or left[node] >= 0
            verdicts.append(has_slot and staying != self._limits.max_workers)
            staying += verdicts[-1]
        return verdicts

    def expects_more(self, running: Sequence[str]) -> bool:
        """Whether to wait for more workers. Other programs may keep what they hold for ever."""
        if not self._room(running) or len(running) == self._limits.max_workers:
            return False
        # Without a request, the next count may find what an earlier job is just giving back.
        seconds = self._settings.timeout_s if self.pending else 2 * _COUNT_SECONDS
        return time.monotonic() - self._last_request < seconds

    def describe(self) -> str:
        has = f"Each needs {dict(self._resources)}, and the cluster has {ray.cluster_resources()}"
        listed = f". The discovery lists {sum(self._slots.values())} slots on its nodes"
        return has + (listed if self._discovery else "")

    def give_up(self, call: Any) -> None:
        """Drops an actor that failed to start. The next would probably fail in the same way."""
        ray.kill(self.pending.pop(call).actor)
        self._next_count = time.monotonic() + _RETRY_SECONDS

    def cancel(self) -> None:
        while self.pending:
            ray.kill(self.pending.popitem()[1].actor)
