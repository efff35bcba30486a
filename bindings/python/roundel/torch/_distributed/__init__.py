"""The "roundel" back end of `torch.distributed`.

`_groups` joins the job, and creates a `Communicator` for each of PyTorch's groups. `Calls` turns
PyTorch's calls into the communicator's operations. PyTorch gets them as a `Backend`, or before
version 2.14 as a `ProcessGroup`.
"""

from __future__ import annotations

import functools
import importlib
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from roundel import _membership

NAME = "roundel"
HAS_PYTHON_BACKENDS = torch.__version__ >= "2.14.0a0"
"""Whether PyTorch can subclass `Backend` in Python, and finds `register` as an entry point."""


def register() -> None:
    if dist.is_available() and not hasattr(dist.Backend, NAME.upper()):
        dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
        if torch.__version__ < "2.16.0a0":
            _allow_monitored_barrier()


def prepare_for_elastic_job() -> None:
    if dist.is_available() and _membership.is_elastic():
        importlib.import_module(f"{__name__}._elastic").install()


def _create(group: Any, options: object) -> Any:
    """`options` are those of another back end, and tune only its own threads and streams."""
    communicator = importlib.import_module(f"{__name__}._groups").create(group)
    if HAS_PYTHON_BACKENDS:
        return importlib.import_module(f"{__name__}._backend").Backend(communicator)
    return importlib.import_module(f"{__name__}._process_group").ProcessGroup(communicator)


def _allow_monitored_barrier() -> None:
    """Before PyTorch 2.16, that function refuses every back end that is not named Gloo."""
    plain = dist.monitored_barrier

    @functools.wraps(plain)
    def monitored_barrier(
        group: Any = None, timeout: timedelta | float | None = None, wait_all_ranks: bool = False
    ) -> Any:
        group = group or dist.group.WORLD
        if not hasattr(group, "monitored_barrier") or dist.get_backend(group) != NAME:
            return plain(group, timeout, wait_all_ranks)
        limit = timeout if isinstance(timeout, timedelta) else timedelta(seconds=timeout or 0)
        return group.monitored_barrier(limit, wait_all_ranks=wait_all_ranks)

    for module in dist, dist.distributed_c10d:
        vars(module)["monitored_barrier"] = monitored_barrier
