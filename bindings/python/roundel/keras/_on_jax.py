"""The JAX implementation of the backend interface in `_on_tensorflow.py`."""

import contextlib
from typing import Any

import keras

import roundel.jax as binding
from roundel._compat import zip_strict
from roundel._graph_step import StepSettings, name_of, new_guard_number
from roundel._policy import ReductionPolicy, Skip, Tensors, Update
from roundel._variables import EAGER, Access
from roundel.jax._order import in_program_order as with_binding_errors
from roundel.jax._reducer import reduce_step

__all__ = ["binding", "with_binding_errors"]

is_stateless = True
eager_scope = eager_variables = contextlib.nullcontext
to_tensor = keras.ops.convert_to_tensor
recv = binding.recv


def access() -> Access:
    return EAGER


def clear_accumulators(_: Access) -> None:
    """Does nothing, because this backend does not accumulate."""


class Updater:
    def __init__(self, policy: ReductionPolicy) -> None:
        self._policy = policy
        self._guard_number = new_guard_number()

    def step(
        self,
        gradients: Tensors,
        variables: Tensors,
        update: Update,
        skip: Skip,
        settings: StepSettings,
    ) -> Any:
        policy, gradients = self._policy, list(gradients)
        if not policy.communicates():
            return update(gradients)
        shared = {}
        for index, is_local in enumerate(policy.are_local(variables)):
            if gradients[index] is not None and not is_local:
                shared[index] = name_of(variables[index], index), gradients[index]
            elif gradients[index] is not None and policy.scale_local_gradients:
                gradients[index] = gradients[index] / len(policy.process_set.ranks)
        values = settings.values or [each.value for each in variables]
        parameters = [(name, values[index]) for index, (name, _) in shared.items()]
        settings = settings._replace(learning_rates=list(map(to_tensor, settings.learning_rates)))
        results = reduce_step(policy, self._guard_number, shared, parameters, settings)
        for index, result in zip_strict(shared, results):
            gradients[index] = result
        return update(gradients)
