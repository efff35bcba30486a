"""The "roundel" back end of `torch.distributed`.

PyTorch finds `register` through an entry point. `_groups` joins the job and creates a `Backend` for
each group. The back end describes each call as an `Operation`, and returns a `Work` if it is async.
"""

import importlib
from typing import Any

import torch
import torch.distributed as dist

NAME = "roundel"
_OLDEST_TORCH = "2.14"
"""The first version that supports back ends written in Python, and loads the entry point."""


def register() -> None:
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])


def register_if_too_old() -> None:
    """Makes an older PyTorch report its version as the problem, not an unknown back end."""
    if _is_too_old() and dist.is_available() and not hasattr(dist.Backend, NAME.upper()):
        register()


def _is_too_old() -> bool:
    return bool(torch.__version__ < f"{_OLDEST_TORCH}.0a0")


def _create(group: Any, options: object) -> Any:
    if _is_too_old():
        raise RuntimeError(
            f'the back end "{NAME}" needs PyTorch {_OLDEST_TORCH} or later, not '
            f"{torch.__version__}; roundel.torch works with this one"
        )
    if options is not None:
        raise ValueError(f'the back end "{NAME}" takes no pg_options, but got {options!r}')
    return importlib.import_module(f"{__name__}._groups").create(group)
