"""Decides which gradients of a tape or an optimizer need reducing."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from roundel import _native
from roundel._compat import zip_strict
from roundel._graph_step import StepSettings
from roundel._policy import ReductionPolicy, Tensors
from roundel._process_sets import id_of
from roundel.tensorflow._guard import is_variable
from roundel.tensorflow._launch import job_info
from roundel.tensorflow._reductions import divide
from roundel.tensorflow._round import Round

_UNKNOWN = StepSettings()


class _ReducedGradient(NamedTuple):
    """Records that a variable's gradient has been reduced, but not yet applied."""

    variable: weakref.ref[Any]
    gradient: weakref.ref[Any]
    policy: ReductionPolicy


# Keyed by graph, then by the variable's id.
_reduced: weakref.WeakKeyDictionary[Any, dict[int, _ReducedGradient]] = weakref.WeakKeyDictionary()


class Reducer:
    """Takes gradients in the order of their variables, with None for a missing gradient."""

    def __init__(self, policy: ReductionPolicy) -> None:
        self.policy = policy

    def reduce(
        self, gradients: Tensors, variables: Tensors, settings: StepSettings = _UNKNOWN
    ) -> list[Any]:
        """Reduces gradients that the program sees before it applies them, and records that."""
        gradients = _reduce(self.policy, gradients, variables, [True] * len(variables), settings)
        records = _reduced.setdefault(tf.compat.v1.get_default_graph(), {})
        for gradient, variable in zip_strict(gradients, variables):
            if gradient is not None and is_variable(variable):
                record = _ReducedGradient(weakref.ref(variable), weakref.ref(gradient), self.policy)
                records[id(variable)] = record
        return gradients

    def pending_reduction(
        self, gradients: Tensors, variables: Tensors, settings: StepSettings
    ) -> Callable[[Tensors], list[Any]]:
        """Returns a function that reduces those gradients that `reduce` has not reduced.

        If the program replaced a reduced gradient, as clipping does, the new tensor may or may not
        be the same on all ranks. It is averaged, which has no effect if it is.
        """
        records = _reduced.get(tf.compat.v1.get_default_graph(), {})
        new, replaced = [], []
        for gradient, variable in zip_strict(gradients, variables):
            record = records.pop(id(variable), None)
            known = record if record and record.variable() is variable else None
            new.append(known is None)
            replaced.append(known is not None and self._was_replaced(known, gradient))

        def finish(gradients: Tensors) -> list[Any]:
            gradients = _reduce(self.policy, gradients, variables, new, settings)
            averaging = dataclasses.replace(self.policy, op=_native.Average, predivide=1.0)
            return _reduce(averaging, gradients, variables, replaced, settings=None)

        return finish

    def _was_replaced(self, record: _ReducedGradient, gradient: Any) -> bool:
        other, variable = record.policy, [record.variable()]
        return (
            other is not self.policy
            and record.gradient() is not gradient
            and other.process_set.ranks == self.policy.process_set.ranks
            and other.are_local(variable) == self.policy.are_local(variable) == [False]
        )


def _reduce(
    policy: ReductionPolicy,
    gradients: Tensors,
    variables: Tensors,
    mask: list[bool],
    settings: StepSettings | None,
) -> list[Any]:
    """With `settings`, the reduction is a step, and is checked."""
    gradients = list(gradients)
    if not any(mask) or not policy.communicates():
        return gradients
    shared = []
    for index, is_local in enumerate(policy.are_local(variables)):
        if not mask[index]:
            continue
        if not is_local and (gradients[index] is not None or tf.executing_eagerly()):
            shared.append(index)
        elif gradients[index] is not None and policy.scale_local_gradients:
            gradients[index] = divide(gradients[index], job_info(id_of(policy.process_set)).size)
    if not shared:
        return gradients
    name = "replaced_gradients" if settings is None else "gradients"
    return Round(name, policy, variables, shared).run(gradients, settings)
