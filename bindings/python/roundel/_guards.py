"""Prepares the arguments of a guard that runs as a node of a TensorFlow or JAX graph."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

new_guard_number = itertools.count(1).__next__
"""A number stands for one guard, which counts the steps of one model."""


class StepSettings(NamedTuple):
    """What an optimizer tells the guard about its next step."""

    learning_rates: Sequence[Any] = ()
    is_loss_scaled: bool | None = None  # None if there is no optimizer to ask.
    values: Sequence[Any] | None = None  # Of the variables, if these do not hold them.


@dataclass
class GuardInputs:
    """Tensors, and their layout as `bindings/common/guard.h` defines it."""

    tensors: list[Any] = field(default_factory=list)
    layout: str = ""

    def add_parameter(self, name: str, tensor: Any, is_part: bool = False) -> None:
        self._add("p" if is_part else "w", name, tensor)

    def add_gradient(self, name: str, own: Any, result: Any) -> None:
        self._add("g", name, own, result)

    def _add(self, letter: str, name: str, *tensors: Any) -> None:
        self.layout += letter + (name.replace("\n", " ") or "unnamed") + "\n"
        self.tensors += tensors


def name_of(variable: Any, position: int) -> str:
    """Names a variable of Keras or TensorFlow. Only Keras 3 has the layer's name in `path`."""
    name = getattr(variable, "path", None) or getattr(variable, "name", None)
    return f"{name} (variable {position})" if name else f"variable {position}"
