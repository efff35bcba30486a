"""Averages metrics over shards of different sizes."""

import math
from typing import Any

import numpy as np

from roundel._native import Sum
from roundel._objects import arrays
from roundel._process_sets import ProcessSet, global_process_set


def weighted_mean(
    value: Any,
    weight: Any,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    timeout: float | None = None,
) -> Any:
    """Returns the weighted mean of the members' values, computed in float64.

    Args:
        value: A number, list or tensor, such as the mean over this rank's shard.
        weight: For example, the shard's size. A value with weight 0 is ignored, even if it is NaN.

    Returns:
        A float or a list. It is NaN if all weights are 0.
    """
    weight = float(weight)
    if not 0 <= weight < math.inf:
        raise ValueError(f"weight must be a finite number, 0 or more, not {weight}")
    values = np.array(value.tolist() if hasattr(value, "tolist") else value, np.float64)
    parts = [np.asarray(values * weight) if weight else np.zeros_like(values), np.array(weight)]
    total, count = arrays.grouped_allreduce(
        parts, name=name, op=Sum, process_set=process_set, timeout=timeout
    )
    return (total / count if count else total * math.nan).tolist()
