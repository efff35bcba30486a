"""Describes a step to the nodes of a TensorFlow or JAX graph that reduce and check it.

`bindings/common/graph_reducer.h` and `graph_guard.h` define the two layouts.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

new_guard_number = itertools.count(1).__next__
"""A number stands for one guard, which counts the steps of one model."""

ABSENT, SPARSE, DENSE = "asd"


class StepSettings(NamedTuple):
    """What an optimizer tells the guard about its next step."""

    learning_rates: Sequence[Any] = ()
    is_loss_scaled: bool | None = None  # None if there is no optimizer to ask.
    values: Sequence[Any] | None = None  # Of the variables, if these do not hold them.


def gradient_line(form: str, position: int, count: int, name: str, group: int = 0) -> str:
    """The `count` of reduced gradients keeps most pairs of models out of each other's buckets."""
    return _line(f"{form} {position}/{count} {group} ", name)


def parameter_line(name: str, is_part: bool = False) -> str:
    return _line("p" if is_part else "w", name)


def name_of(variable: Any, position: int) -> str:
    """Names a variable of Keras or TensorFlow. Only Keras 3 has the layer's name in `path`."""
    name = getattr(variable, "path", None) or getattr(variable, "name", None)
    return f"{name} (variable {position})" if name else f"variable {position}"


def _line(start: str, name: str) -> str:
    return start + (name.replace("\n", " ") or "unnamed") + "\n"
