"""Checkpoints that one rank writes and reads on behalf of all ranks."""

from __future__ import annotations

import contextlib
import errno
import os
import pickle
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import torch

from roundel import _info
from roundel._files import flush
from roundel._objects import broadcast_object
from roundel._process_sets import ProcessSet, global_process_set
from roundel._waiting import barrier
from roundel.torch._state import broadcast_tree, has_state, load_state

_VERSION_KEY = "format_version"
_VERSION = 1
_DIRECTORY_ATTRIBUTE = 0x10


def save_checkpoint(
    path: str | os.PathLike[str],
    /,
    *,
    root_rank: int = 0,
    process_set: ProcessSet = global_process_set,
    timeout: float | None = None,
    **values: Any,
) -> None:
    """Writes the root's `values` to `path`, as in `save_checkpoint(path, model=model, step=7)`.

    A value that has a `state_dict` is saved as that dict. The file is replaced atomically. All
    members must call this. They all return once the file is on disk, or all raise the root's error.
    """
    if _VERSION_KEY in values:
        raise ValueError(f"a checkpoint keeps the name {_VERSION_KEY} for itself")

    def save() -> None:
        saved = {
            key: each.state_dict() if has_state(each) else each for key, each in values.items()
        }
        _write(Path(path).resolve(), {_VERSION_KEY: _VERSION, **saved})

    # A failed GPU reduction raises only at the next call. Make that call before saving its output.
    barrier(process_set, timeout)
    _on_root(save, f"save {path}", root_rank, process_set, timeout)


def load_checkpoint(
    path: str | os.PathLike[str],
    /,
    *,
    root_rank: int = 0,
    process_set: ProcessSet = global_process_set,
    timeout: float | None = None,
    **targets: Any,
) -> dict[str, Any] | None:
    """Loads the root's file into `targets` on all members: `load_checkpoint(path, model=model)`.

    Returns:
        The saved values that have no target, or None if the file does not exist.
    """
    if invalid := [name for name, each in targets.items() if not has_state(each)]:
        raise TypeError(f"{invalid[0]} has no state_dict. Plain values are returned, not loaded")

    def read() -> dict[str, Any] | None:
        content = _read(Path(path))
        if content is not None and (missing := sorted(targets.keys() - content.keys())):
            raise ValueError(f"it has no {missing[0]}, only {', '.join(content) or 'its version'}")
        return content

    loaded = _on_root(read, f"load {path}", root_rank, process_set, timeout)
    content: dict[str, Any] | None = broadcast_tree(
        loaded, root_rank, "checkpoint", process_set, timeout
    )
    if content is not None:
        for name, target in targets.items():
            load_state(target, content.pop(name))
    return content


def _on_root(
    action: Callable[[], Any], task: str, root: int, members: ProcessSet, timeout: float | None
) -> Any:
    """Runs `action` on the root, and returns its result there. If it fails, all members raise."""
    result, cause, failure = None, None, None
    if _info.rank() == root:
        try:
            result = action()
        except Exception as error:  # noqa: BLE001 - raised below, on every rank.
            cause, failure = error, _picklable_error(error, f"rank {root} cannot {task}")
    failure = broadcast_object(failure, root, "checkpoint status", members, timeout)
    if failure is not None:
        raise failure from cause
    return result


def _picklable_error(error: BaseException, subject: str) -> Exception:
    # torch.save wraps the OSError of a full disk in its own exception.
    for each in (error, error.__context__):
        if isinstance(each, OSError) and each.errno is not None:
            return OSError(each.errno, f"{subject}: {each.strerror}")
    return (ValueError if isinstance(error, ValueError) else RuntimeError)(f"{subject}: {error}")


def _write(path: Path, content: dict[str, Any]) -> None:
    # A fixed name, so that the next save overwrites any file that a killed process left.
    partial = path.with_name(f".{path.name}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with partial.open("wb") as file:
            torch.save(content, file)
        flush(partial)
        _check_loadable(partial, content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    flush(path.parent)


def _check_loadable(path: Path, content: dict[str, Any]) -> None:
    """Fails at save time, and names the value, if the file would not load when the job resumes."""

    def loads() -> bool:
        with contextlib.suppress(pickle.UnpicklingError):
            torch.load(str(path), map_location="cpu", weights_only=True, mmap=True)
            return True
        return False

    for key, value in () if loads() else content.items():
        torch.save(value, path)
        if not loads():
            raise ValueError(
                f"{key} would not load with weights_only=True. Make it of tensors, Python's "
                "numbers, strings, lists and dicts"
            )


@contextlib.contextmanager
def _refusing_negative_offsets() -> Iterator[None]:
    """`zipfile` seeks to them, and the OSError would look as if the disk had failed."""
    try:
        yield
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        raise zipfile.BadZipFile("an offset lies before the start of the file") from None


def _verify(file: BinaryIO) -> None:
    """Checks the entries of the zip archive against their checksums, which `torch.load` ignores."""
    with _refusing_negative_offsets(), zipfile.ZipFile(file) as archive:
        entries = archive.infolist()
        # PyTorch would leave such an entry's tensor uninitialized.
        if any(entry.external_attr & _DIRECTORY_ATTRIBUTE for entry in entries):
            raise zipfile.BadZipFile("an entry is marked as a directory")
        # All checksums are 0 after `torch.serialization.set_crc32_options(False)`.
        if any(entry.CRC for entry in entries) and (name := archive.testzip()):
            raise zipfile.BadZipFile(f"the entry {name} does not match its checksum or header")
    file.seek(0)


def _read(path: Path) -> dict[str, Any] | None:
    try:
        file = path.open("rb")
    except FileNotFoundError:
        return None
    with file:
        try:
            _verify(file)
            content = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # noqa: BLE001 - a damaged file can raise nearly anything.
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            raise ValueError(f"it is damaged, or no checkpoint ({cause})") from None
    version = content.pop(_VERSION_KEY, None) if isinstance(content, dict) else None
    if version is None:
        raise ValueError(f"it has no {_VERSION_KEY}, so save_checkpoint has not written it")
    if version != _VERSION:
        raise ValueError(f"it has format {version}, and this Roundel reads format {_VERSION}")
    return dict(content)
