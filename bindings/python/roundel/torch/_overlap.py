"""Finds those of the program's own gradient tensors that cannot be reduced in place."""

from collections.abc import Iterable
from typing import Any

import torch

from roundel.torch._adapter import extent
from roundel.torch._gradient import Gradient


def find_overlapping(gradients: Iterable[Gradient]) -> set[Gradient]:
    """Returns those that may share memory with another. It replaces those that are read-only."""
    spans: list[tuple[int, int, Gradient]] = []
    for each in gradients:
        grad: Any = each.param.grad
        if grad.layout is not torch.strided or not grad.numel():
            continue
        if _is_read_only(grad):
            grad = each.replace_by_copy()
        spans.append((*extent(grad), each))
    spans.sort(key=lambda span: span[0])

    overlapping: set[Gradient] = set()
    furthest = None
    for start, end, each in spans:
        if furthest and start < furthest[0] and each is not furthest[1]:
            overlapping.update((each, furthest[1]))
        if not furthest or end > furthest[0]:
            furthest = end, each
    return overlapping


def _is_read_only(grad: torch.Tensor) -> bool:
    if grad.is_inference() and not torch.is_inference_mode_enabled():
        return True
    return not grad.is_contiguous() and 0 in grad.stride()  # Expanded.
