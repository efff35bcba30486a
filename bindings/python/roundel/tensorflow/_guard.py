"""Adds the checks for drifting replicas and for the source of a NaN to a step."""

import sys
import weakref
from collections import Counter
from typing import Any

import tensorflow as tf

from roundel import _native
from roundel._guards import GuardInputs, StepSettings, name_of, new_guard_number
from roundel._policy import ReductionPolicy, Tensors
from roundel._process_sets import id_of
from roundel.tensorflow._launch import Call, collective, guard_part
from roundel.tensorflow._reductions import is_sparse

# By the id of each variable, because a program makes a new tape for each step. Checks in one graph
# may run in any order, so the n-th of a graph has the n-th guard.
_guards_of: dict[int, list[int]] = {}
_guards_without_variables: list[int] = []
_checks_in: weakref.WeakKeyDictionary[Any, Counter[int]] = weakref.WeakKeyDictionary()


def is_variable(source: Any) -> bool:
    return hasattr(source, "assign")


def check_step(
    own: dict[int, Any],
    results: Tensors,
    sources: Tensors,
    policy: ReductionPolicy,
    settings: StepSettings,
) -> list[Any]:
    """Returns `results`, which in a graph then wait for the check.

    `own` has this rank's gradient, or None, by the position of each source that is not local.
    """
    trained = [i for i in own if is_variable(sources[i]) and results[i] is not None]
    number = _guard_number([sources[i] for i in trained])
    inputs = GuardInputs()
    # With Adasum, each rank takes a step of its own before the reduction.
    for i in trained if policy.op != _native.Adasum else ():
        inputs.add_parameter(name_of(sources[i], i), *_read(sources[i], results[i], number))
    for i, gradient in own.items():
        if gradient is not None:
            name = name_of(sources[i] if is_variable(sources[i]) else None, i)
            inputs.add_gradient(name, _values_of(gradient), _values_of(results[i]))
    if not inputs.tensors:
        return list(results)

    rates = [tf.cast(tf.convert_to_tensor(each), tf.float64) for each in settings.learning_rates]
    if (is_loss_scaled := settings.is_loss_scaled) is None:
        is_loss_scaled = _computes_in_float16()
    call = Call(id_of(policy.process_set), label="gradients.check")
    arguments = (float(number), float(is_loss_scaled), inputs.layout, rates, inputs.tensors)
    op = collective("guard", call, None, *arguments)
    if tf.executing_eagerly():
        return list(results)
    # An update that ran while the check held a variable's tensor would have to copy it.
    with tf.control_dependencies([op]):
        return [each if each is None else tf.identity(each) for each in results]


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


def _read(variable: Any, gradient: Any, guard_number: int) -> tuple[Any, bool]:
    """Returns the variable's tensor, or this step's part of it, and whether it is only a part."""
    if not isinstance(variable, tf.Variable):
        variable = variable.value  # Keras 3 wraps TensorFlow's variable.
    # Reading all of an embedding would copy it, and so would reading a variable on a GPU.
    if (is_sparse(gradient) or "GPU" in variable.device) and variable.shape.rank:
        count = variable.shape[0]
        first = tf.minimum(guard_part(guard_number), count)
        return tf.gather(variable, tf.range(first, count, _native.GUARD_PERIOD)), True
    return variable.read_value(), False


def _values_of(gradient: Any) -> Any:
    return gradient.values if is_sparse(gradient) else gradient


def _computes_in_float16() -> bool:
    """A tape cannot see the optimizer, but such a model always has its loss scaled."""
    loaded = (sys.modules[name] for name in ("keras", "tf_keras") if name in sys.modules)
    return any(each.mixed_precision.global_policy().compute_dtype == "float16" for each in loaded)
