"""Compares tensors across ranks by their checksums."""

from __future__ import annotations

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from roundel import _info
from roundel._objects import allgather_object
from roundel._process_sets import ProcessSet, global_process_set
from roundel.common.exceptions import MismatchError


def summarize(dtype: str, shape: Iterable[int], memory: Any) -> str:
    return f"{dtype} {list(shape)} with checksum {zlib.crc32(memory):08x}"


def named_tensors(tensors: Any) -> list[tuple[str, Any]]:
    """Returns (name, tensor) pairs, given a dict, or an iterable of tensors or of such pairs."""
    if isinstance(tensors, Mapping):
        return [(str(name), tensor) for name, tensor in tensors.items()]
    return [
        (str(each[0]), each[1]) if isinstance(each, tuple) else (f"parameter.{index}", each)
        for index, each in enumerate(tensors)
    ]


def compare(
    tensors: Any, summary_of: Callable[[Any], str], members: ProcessSet, timeout: float | None
) -> None:
    pairs = named_tensors([tensors] if hasattr(tensors, "dtype") else tensors)
    own = {name: summary_of(tensor) for name, tensor in pairs}
    by_rank = dict(allgather_object((_info.rank(), own), "check_replicas", members, timeout))
    for name in dict.fromkeys(name for summaries in by_rank.values() for name in summaries):
        ranks_with = defaultdict(list)
        for rank, summaries in by_rank.items():
            ranks_with[summaries.get(name, "no such tensor")].append(rank)
        if len(ranks_with) > 1:
            majority = max(ranks_with.values(), key=len)
            detail = ", ".join(f"ranks {ranks} have {what}" for what, ranks in ranks_with.items())
            others = [rank for rank in by_rank if rank not in majority]
            raise MismatchError(f'replicas of "{name}" differ: {detail}', name=name, ranks=others)


def check_replicas(
    model_or_tensors: Any,
    process_set: ProcessSet = global_process_set,
    timeout: float | None = None,
) -> None:
    """Checks that all members hold the same values.

    Args:
        model_or_tensors: An array, a dict or list of arrays, or a Keras model. Only a model's
            trainable weights are compared, because batch statistics may legitimately differ.

    Raises:
        MismatchError: On all members. It names the first array that differs, and the ranks.
    """
    if hasattr(model_or_tensors, "trainable_weights"):
        weights = enumerate(model_or_tensors.trainable_weights)
        # Drop the layer's name, which depends on how many layers this rank has created.
        model_or_tensors = {f"{i}.{each.name.rpartition('/')[2]}": each for i, each in weights}

    def summary_of(value: Any) -> str:
        array = np.asarray(value)
        return summarize(str(array.dtype), array.shape, array.ravel().view(np.uint8))

    compare(model_or_tensors, summary_of, process_set, timeout)
