"""An elastic job. Ray places the workers, and roundelrun's rules decide each epoch's members."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import ray

from roundel import _placement
from roundel._compat import zip_strict
from roundel._placement import Location
from roundel._run import find_launcher
from roundel.ray._logs import Logs
from roundel.ray._worker import EXITED, ElasticWorker, Function, Settings, Setup, describe_failure

_POLL_SECONDS = 0.1
_COUNT_SECONDS = 1.0
"""How often the cluster's nodes are counted."""
_SAVE_SECONDS = 5.0
"""How long the workers of a failed job may go on, to save their last commit."""
_ARGUMENTS = {
    "--min-np": "min_workers",
    "--reset-limit": "reset_limit",
    "--elastic-timeout": "elastic_timeout",
}


@dataclass(frozen=True)
class Limits:
    min_workers: int
    max_workers: int | None
    reset_limit: int | None
    cooldown_range: tuple[float, ...]
    timeout: float

    def flags(self) -> list[str]:
        flags = [f"--{name}={self.min_workers}" for name in ("num-proc", "min-np")]
        flags.append(f"--elastic-timeout={self.timeout}")
        if self.reset_limit is not None:
            flags.append(f"--reset-limit={self.reset_limit}")
        if self.cooldown_range:
            flags += ["--blacklist-cooldown-range", *map(str, self.cooldown_range)]
        return flags


@dataclass
class _Request:
    """An actor that has no worker yet. Ray may still be looking for a node."""

    actor: Any
    since: float = field(default_factory=time.monotonic)


@dataclass
class _Worker:
    actor: Any
    location: Location
    host: str
    slot: int
    result: Any = None
    next_report: Any = None
    last_notice: Any = None


class ElasticJob:
    """Runs one function once. Its workers end with that call."""

    def __init__(
        self, settings: Settings, resources: Mapping[str, float], limits: Limits, setup: Setup
    ) -> None:
        self._settings, self._resources = settings, resources
        self._limits, self._setup = limits, setup
        self._actor = ray.remote(
            num_cpus=resources["CPU"],
            num_gpus=resources["GPU"],
            max_concurrency=ElasticWorker.THREADS,
        )(ElasticWorker)
        self._requests: dict[Any, _Request] = {}
        """By the call that returns the actor's location."""
        self._workers: dict[int, _Worker] = {}
        self._ids = itertools.count()
        self._host_names = _placement.HostNames()
        self._hosts_of_nodes: dict[str, str] = {}
        self._gpus: dict[str, list[tuple[str, ...]]] = {}
        """The GPUs of each slot of each host."""
        self._results: dict[int, Any] = {}
        self._errors: dict[int, Exception] = {}
        self._state: dict[str, Any] = {"blacklisted": [], "accepts_workers": True, "is_over": False}
        self._excluded_nodes: set[str] = set()
        self._capacity = 0
        self._next_count = 0.0

    def run(self, function: Function, logs: Logs) -> list[Any]:
        self._function, self._logs = function, logs
        with self._running_service():
            self._wait_for_resources()
            deadline = math.inf
            while not self._state["is_over"] or (self._workers and time.monotonic() < deadline):
                self._step()
                if self._state["is_over"]:
                    deadline = min(deadline, time.monotonic() + _SAVE_SECONDS)
        if failure := self._state["failure"]:
            raise RuntimeError(_reworded(failure)) from self._errors.get(self._state["culprit"])
        return [self._results[each] for each in self._state["members"] if each in self._results]

    @contextlib.contextmanager
    def _running_service(self) -> Iterator[None]:
        """launcher/membership_service.cc is the other end."""
        flags = [*self._limits.flags(), f"--start-timeout={self._settings.timeout_s}", "--dry-run"]
        command = [find_launcher(), "--as-membership", *flags]
        pipe = subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as self._service:
            try:
                yield
            finally:
                self._cancel_requests()
                for worker in self._workers.values():
                    ray.kill(worker.actor)

    def _wait_for_resources(self) -> None:
        needed = self._limits.min_workers
        deadline = time.monotonic() + (self._limits.timeout or math.inf)
        while True:
            self._request_actors()
            calls = list(self._requests)
            placed = len(ray.wait(calls, num_returns=needed, timeout=_POLL_SECONDS)[0])
            if placed >= needed:
                return
            if time.monotonic() > deadline:
                raise TimeoutError(
                    f"min_workers is {needed}, but Ray has placed only {placed} with "
                    f"{dict(self._resources)} each within the elastic_timeout of "
                    f"{self._limits.timeout} s. The cluster has {ray.cluster_resources()}"
                )

    def _step(self) -> None:
        self._request_actors()
        reports = {each.next_report: number for number, each in self._workers.items()}
        calls = [*self._requests, *reports]
        if not calls:
            time.sleep(_POLL_SECONDS)
        elif ray.wait(calls, timeout=_POLL_SECONDS)[0]:
            for call in ray.wait(calls, num_returns=len(calls), timeout=0)[0]:
                if call in self._requests:
                    self._start_worker(call)
                elif reports.get(call) in self._workers:
                    self._take_report(reports[call])
        self._logs.deliver()
        # Other programs may hold the resources that a request needs, so it counts only for a while.
        newest = max((each.since for each in self._requests.values()), default=-math.inf)
        is_recent = time.monotonic() - newest < self._settings.timeout_s
        self._tell("advance", expects_more=is_recent and len(self._workers) < self._capacity)

    def _request_actors(self) -> None:
        """Asks for all that fit. Asking for at least `min_workers` lets an autoscaler add nodes."""
        if not self._state["accepts_workers"]:
            return self._cancel_requests()
        blacklisted = self._state["blacklisted"]
        excluded = {node for node, host in self._hosts_of_nodes.items() if host in blacklisted}
        if excluded != self._excluded_nodes:
            self._cancel_requests()
            self._excluded_nodes, self._next_count = excluded, 0.0
        if time.monotonic() < self._next_count:
            return None
        self._next_count = time.monotonic() + _COUNT_SECONDS
        self._capacity = sum(each.host in blacklisted for each in self._workers.values())
        for node in ray.nodes():
            if node["Alive"] and node["NodeID"] not in excluded:
                needs = [(name, amount) for name, amount in self._resources.items() if amount]
                self._capacity += int(min(node["Resources"].get(n, 0) / a for n, a in needs))
        wanted = max(self._capacity, self._limits.min_workers)
        wanted = min(wanted, self._limits.max_workers or wanted)
        selector = {"ray.io/node-id": f"!in({','.join(excluded)})"} if excluded else {}
        for _ in range(wanted - len(self._workers) - len(self._requests)):
            actor = self._actor.options(label_selector=selector).remote()
            self._requests[actor.locate.remote(self._settings.nics)] = _Request(actor)
        return None

    def _cancel_requests(self) -> None:
        while self._requests:
            ray.kill(self._requests.popitem()[1].actor)

    def _start_worker(self, call: Any) -> None:
        try:
            location, node = ray.get(call)
        except ray.exceptions.RayActorError as error:
            message = f"a new worker {describe_failure(error)}"
            if not self._hosts_of_nodes:
                raise RuntimeError(message) from error
            _print(message)
            del self._requests[call]
            return
        actor = self._requests.pop(call).actor
        host = self._hosts_of_nodes[node] = self._host_names.of(location)
        if host in self._state["blacklisted"] or not self._state["accepts_workers"]:
            ray.kill(actor)
            return
        number = next(self._ids)
        worker = _Worker(actor, location, host, self._choose_slot(host, location.gpus))
        self._workers[number] = worker
        # Programs may read their rank before `init`, which corrects this guess.
        variables = _placement.rank_variables([each.host for each in self._workers.values()])[-1]
        variables |= {"ROUNDEL_WORKER": str(number), "ROUNDEL_SLOT": str(worker.slot)}
        variables |= {"ROUNDEL_ELASTIC": "1", "HOROVOD_ELASTIC": "1"}
        if location.gpus:
            gpus = dict.fromkeys(gpu for slot in self._gpus[host] for gpu in slot)
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        worker.result = actor.run.remote(
            f"worker {number} ({host})", variables, self._setup, self._function, self._logs.queue
        )
        worker.next_report = actor.next_report.remote()
        self._tell("add", worker=number, text=host, slot=worker.slot)

    def _choose_slot(self, host: str, gpus: tuple[str, ...]) -> int:
        """A slot keeps its GPUs, so that its number selects them among the visible ones."""
        slots = self._gpus.setdefault(host, [])
        taken = {each.slot for each in self._workers.values() if each.host == host}
        for slot, own in enumerate(slots):
            if own == gpus and slot not in taken:
                return slot
        slots.append(gpus)
        return len(slots) - 1

    def _take_report(self, number: int) -> None:
        worker = self._workers[number]
        try:
            report = ray.get(worker.next_report)
            if json.loads(report)["kind"] != EXITED:
                worker.next_report = worker.actor.next_report.remote()
                self._tell("report", worker=number, text=report)
                return
            self._results[number] = ray.get(worker.result)
            outcome, what = "success", "returned"
        except ray.exceptions.RayError as error:
            self._errors[number] = error
            outcome = "error" if isinstance(error, ray.exceptions.RayTaskError) else "killed"
            what = describe_failure(error)
        self._stop(number)
        self._tell(outcome, worker=number, text=what)

    def _stop(self, number: int) -> None:
        if worker := self._workers.pop(number, None):
            ray.kill(worker.actor)

    def _tell(self, kind: str, **details: object) -> None:
        """Passes an event to the service, and carries out the actions that it answers with."""
        assert self._service.stdin is not None
        assert self._service.stdout is not None
        print(json.dumps({"kind": kind, **details}), file=self._service.stdin, flush=True)
        if not (answer := self._service.stdout.readline()):
            raise RuntimeError(f"roundelrun has ended with status {self._service.wait()}")
        self._state = json.loads(answer)
        for action, number, text in self._state["actions"]:
            if action == "notify":
                self._notify(number, text)
            elif action == "begin":
                self._assign_ranks()
            elif action == "stop":
                self._stop(number)
            else:
                _print(_reworded(text))

    def _notify(self, number: int, notice: str) -> None:
        if worker := self._workers.get(number):
            worker.last_notice = worker.actor.notify.remote(notice, worker.last_notice)

    def _assign_ranks(self) -> None:
        members = [self._workers[number] for number in self._state["members"]]
        shared = _placement.rendezvous_variables([each.location for each in members])
        shared["ROUNDEL_ELASTIC_EPOCH"] = str(self._state["epoch"])
        ranks = _placement.rank_variables([each.host for each in members])
        for number, own in zip_strict(self._state["members"], ranks):
            self._notify(number, json.dumps({"kind": "place", "variables": shared | own}))


def _reworded(message: str) -> str:
    for flag, argument in _ARGUMENTS.items():
        message = message.replace(flag, argument)
    return message


def _print(line: str) -> None:
    print(f"roundel: {line}", file=sys.stderr, flush=True)
