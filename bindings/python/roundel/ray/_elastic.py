"""An elastic job. Ray places the workers, and roundelrun's rules decide each epoch's members."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import ray

from roundel import _placement
from roundel._compat import zip_strict
from roundel._placement import Location
from roundel._run import find_launcher
from roundel.ray._logs import Logs
from roundel.ray._requests import Requests
from roundel.ray._settings import Limits, Settings
from roundel.ray._worker import EXITED, Function, Setup, describe_failure

_POLL_SECONDS = 0.1
_TRIES_PER_SLOT = 3
_SAVE_SECONDS = 5.0
"""How long the workers of a failed job may go on, to save their last commit."""
_ARGUMENTS = {
    "--min-np": "min_workers",
    "--reset-limit": "reset_limit",
    "--elastic-timeout": "elastic_timeout",
}


@dataclass
class _Worker:
    actor: Any
    location: Location
    node: str
    host: str
    slot: int
    result: Any = None
    next_report: Any = None
    last_notice: Any = None


class ElasticJob:
    """Runs one function once. Its workers end with that call."""

    def __init__(self, settings: Settings, limits: Limits, requests: Requests, logs: Logs) -> None:
        self._settings, self._limits = settings, limits
        self._requests, self._logs = requests, logs
        self._workers: dict[int, _Worker] = {}
        self._ids = itertools.count()
        self._host_names = _placement.HostNames()
        self._hosts_of_nodes: dict[str, str] = {}
        self._gpus: dict[str, list[tuple[str, ...]]] = {}
        """The GPUs of each slot of each host."""
        self._results: dict[int, Any] = {}
        self._errors: dict[int, Exception] = {}
        self._state: dict[str, Any] = {"blacklisted": [], "members": []}
        self._state |= {"accepts_workers": True, "is_over": False}

    def run(self, setup: Setup, function: Function) -> list[Any]:
        self._task = ray.put((setup, function, self._logs.queue))
        with self._running_service():
            self._wait_for_resources()
            deadline = math.inf
            while not self._state["is_over"] or (self._workers and time.monotonic() < deadline):
                self._step()
                if self._state["is_over"]:
                    deadline = min(deadline, time.monotonic() + _SAVE_SECONDS)
        if failure := self._state["failure"]:
            raise RuntimeError(_reworded(failure)) from self._errors.get(self._state["culprit"])
        # There are no members if the function never called `init`.
        order = self._state["members"] or sorted(self._results)
        return [self._results[each] for each in order if each in self._results]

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
                self._requests.cancel()
                for worker in self._workers.values():
                    ray.kill(worker.actor)

    def _wait_for_resources(self) -> None:
        needed = self._limits.min_workers
        deadline = time.monotonic() + (self._limits.timeout or math.inf)
        while True:
            self._requests.update([], set())
            placed = len(_ready(list(self._requests.pending)))
            if placed >= needed:
                return
            if time.monotonic() > deadline:
                raise TimeoutError(
                    f"min_workers is {needed}, but Ray has placed only {placed} within the "
                    f"elastic_timeout of {self._limits.timeout} s. {self._requests.describe()}"
                )
            time.sleep(_POLL_SECONDS)

    def _step(self) -> None:
        if self._wants_workers():
            hosts = self._state["blacklisted"]
            banned = {node for node, host in self._hosts_of_nodes.items() if host in hosts}
            self._requests.update(self._nodes(), banned)
        else:
            self._requests.cancel()
        reports = {each.next_report: number for number, each in self._workers.items()}
        for call in _ready([*self._requests.pending, *reports]):
            if call in self._requests.pending:
                self._start_worker(call)
            elif reports.get(call) in self._workers:
                self._take_report(reports[call])
        self._logs.deliver()
        nodes = self._nodes()
        verdicts = zip_strict(self._workers, self._requests.allows(nodes))
        unwanted = [number for number, may_stay in verdicts if not may_stay]
        self._tell("advance", unwanted=unwanted, expects_more=self._requests.expects_more(nodes))

    def _wants_workers(self) -> bool:
        """A function that returns or fails before `init` must not be run again and again."""
        slots = sum(map(len, self._gpus.values()))
        has_tried_enough = self._results or len(self._errors) >= _TRIES_PER_SLOT * max(slots, 1)
        may_begin = self._state["members"] or not has_tried_enough
        return bool(self._state["accepts_workers"] and may_begin)

    def _nodes(self) -> list[str]:
        return [each.node for each in self._workers.values()]

    def _start_worker(self, call: Any) -> None:
        try:
            location, node = ray.get(call)
        except ray.exceptions.RayError as error:
            message = f"a new worker {describe_failure(error)}"
            if not self._hosts_of_nodes:
                raise RuntimeError(message) from error
            _print(message)
            self._requests.give_up(call)
            return
        actor = self._requests.pending.pop(call).actor
        host = self._hosts_of_nodes[node] = self._host_names.of(location)
        if host in self._state["blacklisted"] or not self._state["accepts_workers"]:
            ray.kill(actor)
            return
        number = next(self._ids)
        worker = _Worker(actor, location, node, host, self._choose_slot(host, location.gpus))
        self._workers[number] = worker
        # Programs may read their rank before `init`, which corrects this guess.
        variables = _placement.rank_variables([each.host for each in self._workers.values()])[-1]
        variables |= {"ROUNDEL_WORKER": str(number), "ROUNDEL_SLOT": str(worker.slot)}
        variables |= {"ROUNDEL_ELASTIC": "1", "HOROVOD_ELASTIC": "1"}
        if location.gpus:
            gpus = dict.fromkeys(gpu for slot in self._gpus[host] for gpu in slot)
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        worker.result = actor.run.remote(f"worker {number} ({host})", variables, [self._task])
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
            errors = (ray.exceptions.RayTaskError, ray.exceptions.RaySystemError)
            outcome = "error" if isinstance(error, errors) else "killed"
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


def _ready(calls: list[Any]) -> list[Any]:
    """Waits a moment for any of the calls, and returns all that have ended."""
    if not calls:
        time.sleep(_POLL_SECONDS)
        return []
    ray.wait(calls, timeout=_POLL_SECONDS)
    return list(ray.wait(calls, num_returns=len(calls), timeout=0)[0])


def _reworded(message: str) -> str:
    for flag, argument in _ARGUMENTS.items():
        message = message.replace(flag, argument)
    return message


def _print(line: str) -> None:
    print(f"roundel: {line}", file=sys.stderr, flush=True)
