"""Writes and reads the DTensors of a commit with `torch.distributed.checkpoint`."""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.utils import _pytree

from roundel._commit import Part
from roundel.torch._state import map_leaves
from roundel.torch.elastic._tensors import is_shard, with_local


class Shards:
    """All ranks must create it, and call its methods."""

    def __init__(self) -> None:
        self._checkpoint = importlib.import_module("torch.distributed.checkpoint")
        # Writes run beside training, so their calls must not pair with those of training.
        self._group: Any = dist.new_group()

    def write(self, own: Part, folder: Path) -> tuple[Part, list[Path]]:
        """Returns `own` with empty tensors in place of the shards, and this rank's files."""
        self._checkpoint.save(_by_name(own), checkpoint_id=folder, process_group=self._group)
        files = [*folder.glob(f"__{self._group.rank()}_*")]
        if self._group.rank() == 0:
            files.append(folder / ".metadata")
        return _with_shards_on(own, "meta"), files

    def read(self, own: Part, folder: Path) -> Part:
        own = _with_shards_on(own, None)
        self._checkpoint.load(_by_name(own), checkpoint_id=folder, no_dist=True)
        return own


def _by_name(own: Part) -> dict[str, Any]:
    """A name is like `model.0.head.weight`, where 0 is the first of a value's state dicts."""
    leaves, _ = _pytree.tree_flatten_with_path(own)
    return {
        ".".join(str(getattr(key, "key", getattr(key, "idx", key))) for key in path): leaf
        for path, leaf in leaves
        if is_shard(leaf)
    }


def _with_shards_on(own: Part, device: str | None) -> Part:
    """Replaces each shard with an empty one, by default on the device of its mesh."""

    def replace(leaf: Any) -> Any:
        if not is_shard(leaf):
            return leaf
        local = torch.empty_like(leaf.to_local(), device=device or leaf.device_mesh.device_type)
        return with_local(leaf, local)

    result: Part = map_leaves(replace, own)
    return result
