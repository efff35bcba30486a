"""What depends on the back end, for JAX."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import keras

import roundel.jax as binding
from roundel._policy import Policy
from roundel._variables import EAGER, Access
from roundel.jax._optimizer import reduce_gradients
from roundel.jax._order import in_turn as with_own_errors

__all__ = ["binding", "with_own_errors"]

Value = TypeVar("Value")

is_stateless = True
now = ready_variables = contextlib.nullcontext
to_tensor = keras.ops.convert_to_tensor
recv = binding.recv


def evaluate(tensor: Value) -> Value:
    return tensor


def access() -> Access:
    return EAGER


def clear_windows(_: Access) -> None:
    """There are none, since an update has one pass."""


class Updates:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    def step(
        self,
        gradients: Sequence[Any],
        variables: Sequence[Any],
        update: Callable[[list[Any]], Any],
        skip: Callable[[], Any],
    ) -> Any:
        """Calls `update` with reduced gradients."""
        policy, gradients = self._policy, list(gradients)
        if not policy.communicates():
            return update(gradients)
        shared = {}
        for index, is_local in enumerate(policy.are_local(variables)):
            if not is_local:
                shared[index] = gradients[index]
            elif policy.scale_local_gradients and gradients[index] is not None:
                gradients[index] = gradients[index] / len(policy.process_set.ranks)
        for index, gradient in reduce_gradients(shared, policy).items():
            gradients[index] = gradient
        return update(gradients)
