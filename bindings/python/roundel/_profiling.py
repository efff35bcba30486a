"""The timeline and the report. docs/timeline.md is the manual."""

import json
import os
from typing import Any

from roundel import _native, _place


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Has rank 0 write a timeline from now on, and complete any that it was writing.

    On other ranks it does nothing. Roundel has no cycles to mark.
    """
    _place.rank()  # Which raises ValueError before init.
    _native.switch_timeline(os.fspath(file_path))


def stop_timeline() -> None:
    """Once it has returned on rank 0, the file is complete."""
    _place.rank()
    _native.switch_timeline(None)


def report() -> dict[str, Any] | None:
    """On rank 0, the counters so far of a job that was started with --report. Elsewhere None."""
    return dict(json.loads(_native.report())) if _place.rank() == 0 else None
