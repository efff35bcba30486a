"""Writes commits to a folder in the background, and reads the latest whole one back.

docs/reference/formats.md describes the files.
"""

import hashlib
import json
import os
import re
import secrets
import shutil
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import torch

from roundel import _info
from roundel._commit import Commit, Progress, StateLostError
from roundel._native import Min
from roundel._objects import allgather_object, arrays, broadcast_object
from roundel.torch.elastic._shards import Shards

_FORMAT = 1
_KEPT = 2
_MANIFEST, _REPLICATED, _SHARDS = "manifest.json", "replicated.pt", "shards"
_PARTIAL = ".partial-"


class _Write(NamedTuple):
    progress: Progress
    folder: Path
    checksums: Future[dict[str, str]]


class Folder:
    """Implements `CommitFolder`. All ranks must see the same files."""

    def __init__(self, path: Path, period: int, shards: Shards | None, is_sharded: bool) -> None:
        path.mkdir(parents=True, exist_ok=True)
        if not os.access(path, os.W_OK):
            raise PermissionError(f"cannot write commits to {path}")
        self._path, self._period = path.resolve(), period
        self._shards, self._is_sharded = shards, is_sharded
        self._thread = ThreadPoolExecutor(1, "roundel-commit")
        self._write: _Write | None = None

    def advance(self, number: int, export: Callable[[], Commit]) -> None:
        """Publishes a write that all ranks have finished, and starts one if it is due."""
        is_due = number % self._period == 0
        if self._write and (is_due or _on_all_ranks(self._write.checksums.done())):
            self.finish()
        if is_due:
            # A commit can be made twice, so each attempt gets a folder of its own.
            folder = self._path / (_PARTIAL + broadcast_object(secrets.token_hex(8), 0, "commit"))
            commit = export()
            written = self._thread.submit(self._write_part, commit, folder, _info.rank())
            self._write = _Write(commit.progress, folder, written)

    def finish(self) -> None:
        write, self._write = self._write, None
        if write is None:
            return
        error = write.checksums.exception()
        own = f"rank {_info.rank()}: {error}" if error else write.checksums.result()
        parts = allgather_object(own, "commit checksums")
        if _info.rank() != 0:
            return
        problem = next((each for each in parts if isinstance(each, str)), None)
        try:
            problem = problem or self._publish(write, parts)
        except OSError as failure:
            problem = str(failure)
        if problem:
            shutil.rmtree(write.folder, ignore_errors=True)
            _warn(f"commit {write.progress.number} was not written to {self._path}: {problem}")

    def abandon(self) -> None:
        if self._write:
            wait([self._write.checksums])
        self._write = None

    def read(self) -> Commit | None:
        names = [each.name for each in self._published()] if _info.rank() == 0 else None
        problems = []
        for name in broadcast_object(names, 0, "commits"):
            found = allgather_object(_find_damage(self._path / name), "commit damage")
            if not (problem := next(filter(None, found), None)):
                return self._read_part(self._path / name)
            problems.append(f"{name}: {problem}")
            if _info.rank() == 0:
                _warn(f"skipping {self._path / name}: {problem}")
        if problems:
            raise StateLostError(f"no commit in {self._path} is whole ({'; '.join(problems)})")
        return None

    def _published(self) -> list[Path]:
        """The latest first."""
        found = [each for each in self._path.iterdir() if re.fullmatch(r"commit-\d+", each.name)]
        return sorted(found, key=_number_of, reverse=True)

    def _write_part(self, commit: Commit, folder: Path, rank: int) -> dict[str, str]:
        own, files = commit.own, []
        if self._shards:  # First, because the other ranks wait for this one there.
            own, files = self._shards.write(own, folder / _SHARDS)
        folder.mkdir(exist_ok=True)
        files.append(_save({"own": own, "generators": commit.generators}, folder / _part_of(rank)))
        if rank == 0:
            files.append(_save(commit.replicated, folder / _REPLICATED))
        return {str(each.relative_to(folder)): _checksum(each) for each in files}

    def _publish(self, write: _Write, parts: list[dict[str, str]]) -> str | None:
        """Returns what prevents it."""
        files = {name: checksum for part in parts for name, checksum in part.items()}
        if missing := [name for name in files if not (write.folder / name).exists()]:
            return f"rank 0 does not see {missing[0]}. All ranks must share that folder"
        manifest = {"format": _FORMAT, **write.progress._asdict(), "ranks": len(parts)}
        (write.folder / _MANIFEST).write_text(json.dumps(manifest | {"sha256": files}, indent=2))
        _flush([write.folder / _MANIFEST, write.folder])
        target = self._path / f"commit-{write.progress.number}"
        shutil.rmtree(target, ignore_errors=True)  # One that `read` has found damaged.
        write.folder.rename(target)
        _flush([self._path])
        earlier = [each for each in self._published() if _number_of(each) <= _number_of(target)]
        for old in earlier[_KEPT:]:
            old.rename(self._path / (_PARTIAL + secrets.token_hex(8)))
        for each in self._path.glob(f"{_PARTIAL}*"):
            self._thread.submit(shutil.rmtree, each, ignore_errors=True)
        return None

    def _read_part(self, folder: Path) -> Commit:
        manifest = json.loads((folder / _MANIFEST).read_text())
        if manifest["format"] != _FORMAT:
            raise StateLostError(
                f"{folder} has format {manifest['format']}, and this Roundel reads format {_FORMAT}"
            )
        has_same_size = manifest["ranks"] == _info.size()
        if self._is_sharded and not has_same_size:
            raise StateLostError(
                f"{folder} has a sharded state of {manifest['ranks']} ranks, but this job has "
                f"{_info.size()}"
            )
        part = _load(folder / _part_of(_info.rank() if has_same_size else 0))
        own = self._shards.read(part["own"], folder / _SHARDS) if self._shards else part["own"]
        progress = Progress(manifest["number"], manifest["steps"], manifest["time"])
        commit = Commit(progress, _load(folder / _REPLICATED), own, part["generators"])
        return commit if has_same_size else commit.for_another_rank()


def _find_damage(folder: Path) -> str | None:
    """Checks this rank's share of the files."""
    try:
        checksums = json.loads((folder / _MANIFEST).read_text())["sha256"]
        for name in sorted(checksums)[_info.rank() :: _info.size()]:
            if _checksum(folder / name) != checksums[name]:
                return f"{name} does not match its checksum"
    except OSError as error:
        return str(error)
    except (ValueError, KeyError, TypeError):
        return f"{_MANIFEST} is damaged"
    return None


def _on_all_ranks(is_true: bool) -> bool:
    return bool(arrays.allreduce(int(is_true), name="commit written", op=Min))


def _number_of(folder: Path) -> int:
    return int(folder.name.removeprefix("commit-"))


def _part_of(rank: int) -> str:
    return f"rank-{rank}.pt"


def _save(content: object, path: Path) -> Path:
    with path.open("wb") as file:  # Unlike PyTorch's own writer, a file names a full disk.
        torch.save(content, file, pickle_module=cloudpickle, pickle_protocol=5)
    _flush([path])
    return path


def _load(path: Path) -> Any:
    def to_own_gpu(storage: Any, location: str) -> Any:
        return storage.cuda() if location.startswith("cuda") else None

    return torch.load(path, to_own_gpu, weights_only=False)


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _flush(paths: Iterable[Path]) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)
