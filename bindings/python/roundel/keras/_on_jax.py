"""The JAX implementation of the backend interface in `_on_tensorflow.py`."""

import contextlib
from typing import Any

import keras

import roundel.jax as binding
from roundel._guards import GuardInputs, StepSettings, name_of, new_guard_number
from roundel._policy import ReductionPolicy, Skip, Tensors, Update
from roundel._variables import EAGER, Access
from roundel.jax._guard import check_step
from roundel.jax._order import in_program_order as with_binding_errors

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
            if not is_local:
                shared[index] = gradients[index]
            elif policy.scale_local_gradients and gradients[index] is not None:
                gradients[index] = gradients[index] / len(policy.process_set.ranks)
        values, inputs = settings.values or [each.value for each in variables], GuardInputs()
        for index, gradient in policy.allreduce(binding.allreduce, shared).items():
            if gradient is not None:
                inputs.add_parameter(name := name_of(variables[index], index), values[index])
                inputs.add_gradient(name, gradients[index], gradient)
            gradients[index] = gradient
        rates = list(map(to_tensor, settings.learning_rates))
        check_step(
            self._guard_number, inputs, settings._replace(learning_rates=rates), policy.process_set
        )
        return update(gradients)
