"""A job with a fixed number of workers, which last from one call to the next."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from roundel import _placement
from roundel._compat import zip_strict
from roundel.common.exceptions import PeerError
from roundel.ray._logs import Logs
from roundel.ray._settings import Settings
from roundel.ray._worker import Function, Setup, Worker, describe_failure

_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Shape:
    """The workers come in bundles, each of which Ray keeps on one node."""

    bundles: int
    workers_per_bundle: int
    strategy: str
    may_use_current_group: bool


class FixedJob:
    def __init__(self, settings: Settings, resources: Mapping[str, float], shape: Shape) -> None:
        self._settings, self._resources, self._shape = settings, resources, shape
        self._own_group: Any = None
        self._names: list[str] = []
        self.workers: list[Any] = []
        """The actors, in rank order once `start` has returned."""

    def start(self, setup: Setup) -> None:
        self._place()
        located = [each.locate.remote(self._settings.interfaces) for each in self.workers]
        seconds = self._settings.placement_group_timeout_s
        if ray.wait(located, num_returns=len(located), timeout=seconds)[1]:
            raise TimeoutError(
                f"Ray has not placed {len(located)} workers with {dict(self._resources)} each "
                f"within {seconds} s. The cluster has {ray.cluster_resources()}, of which "
                f"{ray.available_resources()} are free"
            )
        locations = [location for location, _ in ray.get(located)]
        order = _placement.rank_order(locations)
        self.workers = [self.workers[index] for index in order]
        ranks = _placement.job_variables([locations[index] for index in order])
        self._names = [f"rank {each['RANK']} ({each['ROUNDEL_HOSTNAME']})" for each in ranks]
        triples = zip_strict(self.workers, self._names, ranks)
        calls = [worker.set_up.remote(name, own, setup) for worker, name, own in triples]
        self._gather(calls, Logs(None))

    def _place(self) -> None:
        shape, count = self._shape, self._shape.workers_per_bundle
        group = ray.util.get_current_placement_group() if shape.may_use_current_group else None
        if group is None:
            bundle = {name: amount * count for name, amount in self._resources.items() if amount}
            group = ray.util.placement_group([bundle] * shape.bundles, shape.strategy)
            self._own_group = group
        actor = ray.remote(num_cpus=self._resources["CPU"], num_gpus=self._resources["GPU"])(Worker)
        for index in range(shape.bundles * count):
            bundle_index = -1 if self._own_group is None else index // count
            strategy = PlacementGroupSchedulingStrategy(group, bundle_index)
            self.workers.append(actor.options(scheduling_strategy=strategy).remote())

    def call(self, function: Function, logs: Logs) -> list[Any]:
        """Ends the job if the call fails or is interrupted, since ranks may be waiting in it."""
        calls = [worker.call.remote(function, logs.queue) for worker in self.workers]
        try:
            return self._gather(calls, logs)
        except BaseException:
            self.kill()
            raise

    def _gather(self, calls: list[Any], logs: Logs) -> list[Any]:
        """Returns all results, or raises for the rank that failed first."""
        pending = {call: rank for rank, call in enumerate(calls)}
        results: list[Any] = [None] * len(calls)
        failure: tuple[int, Exception] | None = None
        deadline = math.inf
        while pending and time.monotonic() < deadline:
            ready = ray.wait(list(pending), num_returns=len(pending), timeout=_POLL_SECONDS)[0]
            logs.deliver()
            for call in ready:
                rank = pending.pop(call)
                try:
                    results[rank] = ray.get(call)
                except ray.exceptions.RayError as error:
                    if not isinstance(getattr(error, "cause", None), PeerError):
                        failure, deadline = (rank, error), 0
                        break
                    failure = failure or (rank, error)
                    deadline = min(deadline, time.monotonic() + _placement.GRACE_SECONDS)
        if failure:
            rank, cause = failure
            raise RuntimeError(f"{self._names[rank]} {describe_failure(cause)}") from cause
        return results

    def shut_down(self) -> None:
        """Lets the ranks finish their timelines and reports, unless a call keeps them busy."""
        leaving = [worker.leave.remote() for worker in self.workers]
        if leaving:
            ray.wait(leaving, num_returns=len(leaving), timeout=_placement.GRACE_SECONDS)
        self.kill()

    def kill(self) -> None:
        while self.workers:
            ray.kill(self.workers.pop())
        if self._own_group is not None:
            ray.util.remove_placement_group(self._own_group)
            self._own_group = None
