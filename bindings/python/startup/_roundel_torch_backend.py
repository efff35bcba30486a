"""Makes torch.distributed use Roundel in place of Gloo and NCCL, for `--torch-backend`.

`roundel.pth` calls `install` when Python starts, if ROUNDEL_TORCH_BACKEND is set. This module is
outside the package so that neither Roundel nor PyTorch is loaded before the script asks for them:
a script may set variables that they read when they are imported.
"""

from __future__ import annotations

import functools
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any

_VARIABLE = "ROUNDEL_TORCH_BACKEND"
_NAME = "roundel"
_C10D = "torch.distributed.distributed_c10d"
_REPLACED = ("gloo", "nccl")
_GUARDED_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_NET")
_GUARD_PREFIX = "roundelrun --torch-backend "
"""How the entry begins that launcher/agent/torch_backend.cc puts first in those variables."""

_has_announced = False


def install() -> None:
    if _C10D in sys.modules:
        # Python prints this and goes on, but the guards stay, so Gloo and NCCL will fail.
        raise ImportError(f"{_VARIABLE} has no effect: an earlier .pth file imports PyTorch")
    sys.meta_path.insert(0, _Finder())
    _remove_guards()


class _Finder:
    """Patches `_C10D` as soon as it has run, before other modules import its functions by name."""

    def __init__(self) -> None:
        self._is_searching = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _C10D or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is None:
            return None
        if not isinstance(spec.loader, SourceFileLoader):
            raise ImportError(f"{_VARIABLE} cannot patch {name}, which {spec.loader!r} loads")
        spec.loader = _Loader(name, spec.loader.path)
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        # An error in `install` would only be printed, and the script would go on with Gloo.
        if (value := os.environ.get(_VARIABLE, _NAME)).lower() != _NAME:
            raise ValueError(f'{_VARIABLE} is "{value}"; it must be {_NAME}, or not be set')
        super().exec_module(module)
        _patch(module, "init_process_group", default=_NAME)
        # Without a back end, these two use that of the parent group.
        _patch(module, "new_group", default=None)
        if hasattr(module, "split_group"):
            _patch(module, "split_group", default=None)


def _patch(c10d: ModuleType, name: str, default: str | None) -> None:
    create: Callable[..., Any] = getattr(c10d, name)
    signature = inspect.signature(create)

    @functools.wraps(create)
    def create_with_roundel(*arguments: Any, **keywords: Any) -> Any:
        call = signature.bind(*arguments, **keywords)
        requested = call.arguments.get("backend")
        is_default = not requested or requested == c10d.Backend.UNDEFINED
        chosen = default if is_default else _replace(requested)
        if chosen is None:
            return create(*arguments, **keywords)

        from roundel.torch._distributed import register

        register()
        call.arguments["backend"] = chosen
        group = create(*call.args, **call.kwargs)
        if chosen != requested:
            _announce(c10d.get_rank(), "the default back end" if is_default else f'"{requested}"')
        return group

    setattr(c10d, name, create_with_roundel)


def _replace(backend: object) -> str | None:
    """Takes "NAME" or "DEVICE:NAME,...". Returns None if Roundel has no part in the result."""
    entries = [entry.rpartition(":") for entry in str(backend).lower().split(",")]
    names = [_NAME if name in _REPLACED else name for _, _, name in entries]
    if _NAME not in names:
        return None
    if set(names) == {_NAME}:
        return _NAME
    return ",".join(f"{entry[0]}:{name}" for entry, name in zip(entries, names))


def _announce(rank: int, replaced: str) -> None:
    global _has_announced
    if rank == 0 and not _has_announced:
        print(f"roundel: torch.distributed uses Roundel in place of {replaced}", file=sys.stderr)
    _has_announced = True


def _remove_guards() -> None:
    """Roundel itself needs NCCL, and PyTorch's RPC and debugging wrapper need Gloo."""
    for variable in _GUARDED_VARIABLES:
        guard, _, original = os.environ.get(variable, "").partition(",")
        if not guard.startswith(_GUARD_PREFIX):
            continue
        if original:
            os.environ[variable] = original
        else:
            del os.environ[variable]
