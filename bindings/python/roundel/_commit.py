"""A commit as a value that can leave its process, for another rank or for the disk."""

from __future__ import annotations

import dataclasses
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from typing_extensions import TypeAlias

Part: TypeAlias = dict[str, Any]


class StateLostError(RuntimeError):
    """The job cannot get its state back, and so must end."""


class Progress(NamedTuple):
    """How far training had come at a commit."""

    number: int = -1
    """Counts the commits. The state with which training began is number 0."""
    steps: int | None = None
    """The optimizer's steps, if the state can count them."""
    time: float = 0.0


@dataclass(frozen=True)
class Commit:
    """Refers to the copies that `save` has made, which nothing changes afterwards."""

    progress: Progress
    replicated: Part
    """What is the same on all ranks."""
    own: Part
    generators: Part
    """The states of this process's random generators."""

    def for_another_rank(self) -> Commit:
        """Ranks must not draw the same random numbers."""
        return dataclasses.replace(self, generators={})


class CommitFolder(Protocol):
    """Keeps commits on the disk. All ranks must call the methods, except for `abandon`."""

    def read(self) -> Commit | None: ...
    def advance(self, number: int, export: Callable[[], Commit]) -> None: ...
    def finish(self) -> None: ...
    def abandon(self) -> None: ...


class Recoverable(Protocol):
    """See `State`. The private names are long, because users' subclasses have names too."""

    _elastic_progress: Progress
    _elastic_steps: int | None
    _elastic_folder: CommitFolder | None

    def save(self) -> None: ...
    def restore(self) -> None: ...
    def sync(self) -> None: ...
    def on_reset(self) -> None: ...
    def _check_exportable(self) -> None: ...
    def _export_commit(self) -> Commit: ...
    def _import_commit(self, commit: Commit) -> None: ...
    def _is_sharded(self) -> bool: ...
    def _reduce_tensor(self, value: object) -> Any: ...
    def _wait_for_gpu(self) -> None: ...


def get_generators() -> Part:
    return {"python": random.getstate(), "numpy": np.random.get_state()}


def set_generators(states: Part) -> None:
    if states:
        random.setstate(states["python"])
        np.random.set_state(states["numpy"])
