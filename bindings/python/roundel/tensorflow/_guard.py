"""Prepares the checks for drifting replicas and for the source of a NaN."""

from __future__ import annotations

import sys
import weakref
from collections import Counter
from collections.abc import Container
from typing import Any

import tensorflow as tf

from roundel import _native
from roundel._graph_step import StepSettings, name_of, new_guard_number, parameter_line
from roundel._policy import Tensors
from roundel.tensorflow._launch import guard_part
from roundel.tensorflow._xla import is_compiling

# By the id of each variable, because a program makes a new tape for each step. Checks in one graph
# may run in any order, so the n-th of a graph has the n-th guard.
_guards_of: dict[int, list[int]] = {}
_guards_without_variables: list[int] = []
_checks_in: weakref.WeakKeyDictionary[Any, Counter[int]] = weakref.WeakKeyDictionary()


def is_variable(source: Any) -> bool:
    return hasattr(source, "assign")


def guard_inputs(
    sources: Tensors,
    reduced: list[int],
    sparse: Container[int],
    settings: StepSettings | None,
    compares_variables: bool,
) -> tuple[float, float, str, list[Any], list[Any]]:
    """Returns the inputs of RoundelFinish from `guard` to `learning_rates`, and `parameters`.

    `reduced` and `sparse` have positions in `sources`. Without `settings`, nothing is checked.
    """
    if settings is None or not reduced:
        return 0.0, 0.0, "", [], []
    trained = [i for i in reduced if is_variable(sources[i])]
    number = _guard_number([sources[i] for i in trained])
    if tf.inside_function():
        _order_calls([sources[i] for i in trained])
    reads = {i: _read(sources[i], i in sparse, number) for i in trained if compares_variables}
    layout = "".join(parameter_line(name_of(sources[i], i), read[1]) for i, read in reads.items())
    rates = [tf.cast(tf.convert_to_tensor(each), tf.float64) for each in settings.learning_rates]
    if (is_loss_scaled := settings.is_loss_scaled) is None:
        is_loss_scaled = _computes_in_float16()
    return float(number), float(is_loss_scaled), layout, rates, [each for each, _ in reads.values()]


def _guard_number(variables: list[Any]) -> int:
    guards = next((_guards_of[id(each)] for each in variables if id(each) in _guards_of), None)
    if guards is None:
        guards = [] if variables else _guards_without_variables
        for variable in variables:
            _guards_of[id(variable)] = guards
            weakref.finalize(variable, _guards_of.pop, id(variable), None)
    position = 0
    if not tf.executing_eagerly():
        checks = _checks_in.setdefault(tf.compat.v1.get_default_graph(), Counter())
        position = checks[id(guards)]
        checks[id(guards)] += 1
    while len(guards) <= position:
        guards.append(new_guard_number())
    return guards[position]


def _order_calls(variables: list[Any]) -> None:
    """Makes an outer function run its calls of this one in turn, since they share a guard.

    TensorFlow orders calls that may write to a variable, and assumes that of any use of its handle.
    """
    for each in variables:
        variable = each if isinstance(each, tf.Variable) else each.value
        if (handle := getattr(variable, "handle", None)) is not None:
            tf.identity(handle)


def _read(variable: Any, is_sparse: bool, guard_number: int) -> tuple[Any, bool]:
    """Returns the variable's tensor, or this step's part of it, and whether it is only a part."""
    if not isinstance(variable, tf.Variable):
        variable = variable.value  # Keras 3 wraps TensorFlow's variable.
    # Reading all of an embedding would copy it, and so would reading a variable on a GPU.
    # XLA passes the variable's own memory.
    if (is_sparse or "GPU" in variable.device) and variable.shape.rank and not is_compiling():
        count = variable.shape[0]
        first = tf.minimum(guard_part(guard_number), count)
        return tf.gather(variable, tf.range(first, count, _native.GUARD_PERIOD)), True
    return variable.read_value(), False


def _computes_in_float16() -> bool:
    """A tape cannot see the optimizer, but such a model always has its loss scaled."""
    loaded = (sys.modules[name] for name in ("keras", "tf_keras") if name in sys.modules)
    return any(each.mixed_precision.global_policy().compute_dtype == "float16" for each in loaded)
