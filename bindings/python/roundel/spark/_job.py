"""The driver's view of the ranks: their places, their output, and how they ended."""

from __future__ import annotations

import contextlib
import enum
import math
import pickle
import queue
import signal
import time
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any, TextIO

from roundel import _placement
from roundel._compat import zip_strict

Event = tuple[Any, ...]
"""A task's connection or None, then the kind of event, then its details."""


class _Blame(enum.IntEnum):
    """How surely a failure is the cause of the others."""

    PEER_ERROR = 0
    ERROR = 1
    """May also come from a lost rank, because TensorFlow raises its own types."""
    DEATH = 2


class Job:
    """Follows the ranks through their tasks' events, on the thread that called `run`."""

    def __init__(
        self, events: queue.SimpleQueue[Event], streams: Mapping[str, TextIO], has_time: bool
    ) -> None:
        self._events, self._streams, self._has_time = events, streams, has_time
        self._ranks: dict[Connection, int] = {}
        self.names: list[str] = []
        self._results: dict[int, bytes] = {}
        self._last_errors: dict[int, str] = {}
        self._raised: set[int] = set()
        self._ended: set[int] = set()
        self._culprit, self._blame, self._failure = 0, _Blame.PEER_ERROR, ""

    def start(self, size: int, seconds: float, variables: Mapping[str, str]) -> None:
        deadline = time.monotonic() + seconds
        arrived: dict[int, tuple[Connection, _placement.Location]] = {}
        while len(arrived) < size:
            if (event := self._next(deadline)) is None:
                raise TimeoutError(
                    f"{len(arrived)} of {size} Spark tasks have reached the driver within the "
                    f"start_timeout of {seconds:g} s. The cluster must run all of them at once"
                )
            task, kind, *details = event
            if kind == "spark":
                raise RuntimeError(f"Spark cannot run {size} ranks: {details[0]}") from details[0]
            if kind == "location":
                arrived[details[0]] = (task, details[1])
        tasks, locations = zip_strict(*(arrived[partition] for partition in range(size)))
        order = _placement.rank_order(locations)
        ranks = _placement.job_variables([locations[index] for index in order])
        for rank, (index, own) in enumerate(zip_strict(order, ranks)):
            self._ranks[tasks[index]] = rank
            self.names.append(f"rank {rank} ({own['ROUNDEL_HOSTNAME']})")
            with contextlib.suppress(OSError):  # `wait` reports the lost task.
                tasks[index].send({**variables, **own})

    def wait(self) -> list[Any]:
        """Returns the results, or raises for the rank whose failure explains the others'."""
        deadline = math.inf
        while len(self._ended) < len(self.names) and (event := self._next(deadline)):
            task, kind, *details = event
            if kind == "spark":
                message = self._failure or f"Spark ended the job: {details[0]}"
                raise RuntimeError(message) from details[0]
            if task in self._ranks and self._ranks[task] not in self._ended:
                self._record(self._ranks[task], kind, details)
            if self._failure:
                # The culprit gets a moment for its exit handlers and its last output.
                deadline = min(deadline, time.monotonic() + _placement.GRACE_SECONDS)
                if self._blame != _Blame.PEER_ERROR and self._culprit in self._ended:
                    break
        if self._failure:
            raise RuntimeError(self._failure)
        for rank, name in enumerate(self.names):
            if rank not in self._results:
                raise RuntimeError(f"{name} exited without returning a result")
        return [pickle.loads(self._results[rank]) for rank in range(len(self.names))]

    def _record(self, rank: int, kind: str, details: Sequence[Any]) -> None:
        if kind in self._streams:
            self._print(rank, kind, details[0])
        elif kind == "returned":
            self._results[rank] = details[0]
        elif kind == "raised":
            is_peer_error, trace = details
            self._raised.add(rank)
            blame = _Blame.PEER_ERROR if is_peer_error else _Blame.ERROR
            self._fail(rank, blame, f"failed:\n\n{trace}")
        else:
            self._ended.add(rank)
            if rank in self._raised:
                return
            if kind == "lost":
                self._fail(rank, _Blame.DEATH, "was lost with its Spark task")
            elif status := details[0]:
                self._fail(rank, _Blame.DEATH, _describe(status, self._last_errors.get(rank)))

    def _fail(self, rank: int, blame: _Blame, what: str) -> None:
        if not self._failure or blame > self._blame:
            self._culprit, self._blame, self._failure = rank, blame, f"{self.names[rank]} {what}"

    def _next(self, deadline: float) -> Event | None:
        left = None if deadline == math.inf else deadline - time.monotonic()
        if left is not None and left <= 0:  # A rank may never stop printing.
            return None
        try:
            return self._events.get(timeout=left)
        except queue.Empty:
            return None

    def _print(self, rank: int, stream: str, lines: list[bytes]) -> None:
        prefix = f"{time.ctime() if self._has_time else ''}[{rank}]<{stream}>:"
        texts = [line.decode(errors="replace") for line in lines]
        for text in texts:
            self._streams[stream].write(prefix + text + "\n" * (not text.endswith(("\n", "\r"))))
        self._streams[stream].flush()
        if stream == "stderr":
            self._last_errors[rank] = texts[-1].strip()


def _describe(status: int, last_error: str | None) -> str:
    if status < 0:
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"
    said = f"; its last line on stderr was: {last_error}" if last_error else ""
    return f"exited with status {status}{said}"
