"""Controls the timeline and reads the report's counters."""

from __future__ import annotations

import json
import os
from typing import Any

from roundel import _info, _native


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Makes rank 0 write a timeline to `file_path`, after it closes any earlier timeline.

    The call does nothing on other ranks. `mark_cycles` is ignored, because Roundel has no cycles.
    """
    _info.rank()  # Raises ValueError before init().
    _native.switch_timeline(os.fspath(file_path))


def stop_timeline() -> None:
    """Ends the timeline. The file is complete when this call returns on rank 0."""
    _info.rank()
    _native.switch_timeline(None)


def report() -> dict[str, Any] | None:
    """On rank 0 of a job started with `--report`, returns the counters so far. Elsewhere None."""
    return dict(json.loads(_native.report())) if _info.rank() == 0 else None
