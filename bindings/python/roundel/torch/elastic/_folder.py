"""Writes commits to a folder in the background, and reads the latest whole one back.

docs/reference/formats.md describes the files.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import secrets
import shutil
import sys
import warnings
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple

import torch

from roundel import _info, _pickling
from roundel._commit import Commit, Progress, StateLostError
from roundel._files import flush
from roundel._native import Min
from roundel._objects import allgather_object, arrays, broadcast_object
from roundel.torch.elastic._shards import Shards

_FORMAT = 1
_KEPT = 2
_MANIFEST, _REPLICATED, _SHARDS = "manifest.json", "replicated.pt", "shards"
_PARTIAL = ".partial-"
_CHUNK_BYTES = 1 << 18


class _Write(NamedTuple):
    progress: Progress
    folder: Path
    ranks: int


class Folder:
    """Implements `CommitFolder`. All ranks must see the same files."""

    def __init__(self, path: Path, period: int, shards: Shards | None, is_sharded: bool) -> None:
        path.mkdir(parents=True, exist_ok=True)
        if not os.access(path, os.W_OK):
            raise PermissionError(f"cannot write commits to {path}")
        self._path, self._period = path.resolve(), period
        self._shards, self._is_sharded = shards, is_sharded
        self._thread = ThreadPoolExecutor(1, "roundel-commit")
        self._pending: tuple[_Write, Future[None]] | None = None

    def advance(self, number: int, export: Callable[[], Commit]) -> None:
        """Checks a write that all ranks have finished, and starts one if it is due."""
        is_due = number % self._period == 0
        if self._pending and (is_due or _on_all_ranks(self._pending[1].done())):
            self.finish()
        if is_due:
            # A commit can be made twice, so each attempt gets a folder of its own.
            folder = self._path / broadcast_object(_partial_name(), 0, "commit folder")
            commit = export()
            write = _Write(commit.progress, folder, _info.size())
            self._pending = write, self._thread.submit(self._write, write, commit, _info.rank())

    def finish(self) -> None:
        if self._pending is None:
            return
        (write, written), self._pending = self._pending, None
        error = written.exception()
        errors = allgather_object(error and f"rank {_info.rank()}: {error}", "commit errors")
        if _info.rank() != 0:
            return
        problem = next(filter(None, errors), None)
        # On a network file system, each rank may have looked before it could see the others' files.
        if not problem and write.folder.exists():
            problem = self._thread.submit(self._publish, write).exception()
        if problem or write.folder.exists():
            shutil.rmtree(write.folder, ignore_errors=True)
            problem = problem or "rank 0 does not see the files of all ranks"
            _warn(f"commit {write.progress.number} was not written to {self._path}: {problem}")

    def abandon(self) -> None:
        if self._pending:
            wait([self._pending[1]])
        self._pending = None

    def read(self) -> Commit | None:
        names = [each.name for each in self._published()] if _info.rank() == 0 else None
        problems = []
        for name in broadcast_object(names, 0, "commits"):
            found = allgather_object(_find_damage(self._path / name), "commit damage")
            if not (problem := next(filter(None, found), None)):
                if _info.rank() == 0:
                    sys.stderr.write(f"roundel: resuming from {self._path / name}\n")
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

    def _write(self, write: _Write, commit: Commit, rank: int) -> None:
        own, files, folder = commit.own, list[Path](), write.folder
        if self._shards:  # First, because the other ranks wait for this one there.
            own, files = self._shards.write(own, folder / _SHARDS)
        folder.mkdir(exist_ok=True)
        files.append(_save({"own": own, "generators": commit.generators}, folder / _part_of(rank)))
        if rank == 0:
            files.append(_save(commit.replicated, folder / _REPLICATED))
        checksums = {str(each.relative_to(folder)): _checksum(each) for each in files}
        (folder / f"{rank}.draft").write_text(json.dumps(checksums))
        (folder / f"{rank}.draft").rename(folder / f"{rank}.done")
        self._publish(write)

    def _publish(self, write: _Write) -> None:
        """Does nothing unless all ranks are done, and no other has begun to publish."""
        markers = [write.folder / f"{rank}.done" for rank in range(write.ranks)]
        try:
            parts = [json.loads(each.read_text()) for each in markers]
            (write.folder / _MANIFEST).touch(exist_ok=False)
        except (FileNotFoundError, FileExistsError):
            return
        files = {name: checksum for part in parts for name, checksum in part.items()}
        manifest = {"format": _FORMAT, **write.progress._asdict(), "ranks": write.ranks}
        (write.folder / _MANIFEST).write_text(json.dumps(manifest | {"sha256": files}, indent=2))
        for each in markers:
            each.unlink()
        flush(write.folder / _MANIFEST, write.folder)
        target = self._path / f"commit-{write.progress.number}"
        if (target / _MANIFEST).exists():  # It is damaged, or the job has gone back since.
            target.rename(self._path / _partial_name())
        write.folder.rename(target)
        flush(self._path)
        earlier = [each for each in self._published() if _number_of(each) <= _number_of(target)]
        for old in earlier[_KEPT:]:
            if (old / _MANIFEST).exists():
                old.rename(self._path / _partial_name())
        for each in self._path.glob(f"{_PARTIAL}*"):
            shutil.rmtree(each, ignore_errors=True)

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
        manifest = json.loads((folder / _MANIFEST).read_text())
        if manifest["format"] != _FORMAT:
            return None  # Reading it says so.
        if missing := {*Progress._fields, "ranks"} - manifest.keys():
            return f"{_MANIFEST} has no {min(missing)}"
        checksums = manifest["sha256"]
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


def _partial_name() -> str:
    return _PARTIAL + secrets.token_hex(8)


def _number_of(folder: Path) -> int:
    return int(folder.name.removeprefix("commit-"))


def _part_of(rank: int) -> str:
    return f"rank-{rank}.pt"


def _save(content: object, path: Path) -> Path:
    with path.open("wb") as file:  # Unlike PyTorch's own writer, a file names a full disk.
        torch.save(content, file, pickle_module=_pickling, pickle_protocol=5)
    flush(path)
    return path


def _load(path: Path) -> Any:
    def to_own_gpu(storage: Any, location: str) -> Any:
        return storage.cuda() if location.startswith("cuda") else None

    return torch.load(path, to_own_gpu, weights_only=False)


def _checksum(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest()


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)
