"""The variables of a model and its optimizer."""

from typing import Any

from roundel._objects import allgather_object
from roundel._process_sets import ProcessSet
from roundel._variables import VariableState
from roundel.keras._flavor import backend
from roundel.keras._mixins import build, is_built


def variables_of(model: Any, *optimizers: Any) -> list[Any]:
    """Without the model's random seeds, which are to differ between ranks."""
    variables = list(model.weights)
    for slots in (each.variables for each in optimizers if each is not None):
        variables += slots if isinstance(slots, list) else slots()
    return variables


def build_alike(model: Any, optimizer: Any, members: ProcessSet) -> bool:
    """Builds the optimizer if any rank's is built. Returns false if some rank's model is not."""
    own = (bool(model.built), optimizer is not None and is_built(optimizer))
    models, optimizers = zip(*allgather_object(own, "built", members), strict=True)
    if all(models) and any(optimizers) and optimizer is not None and not own[1]:
        build(optimizer, model.trainable_weights)
    return all(models)


class KerasState(VariableState):
    """Holds a model, an optimizer, which defaults to the model's own, and the keywords."""

    def __init__(self, model: Any, optimizer: Any = None, **kwargs: Any) -> None:
        if not model.built:
            raise ValueError("the model must be built first, as by model.build(input_shape)")
        self.model = model
        self.optimizer = getattr(model, "optimizer", None) if optimizer is None else optimizer
        if self.optimizer is not None:  # Now, so that a newcomer has the variables to be given.
            build(self.optimizer, model.trainable_weights)
        # A stateless step that fails ruins all that it was given, the random seeds too.
        weights = set(map(id, model.weights))
        others = model.variables if backend.is_stateless else []
        seeds = [each for each in others if id(each) not in weights]
        self._seeds = VariableState(seeds, backend.access(), {})
        super().__init__(variables_of(model, self.optimizer), backend.access(), kwargs)

    def save(self) -> None:
        self._attach_variables()
        self._seeds.save()
        super().save()

    def restore(self) -> None:
        self._attach_variables()
        self._seeds.restore()
        super().restore()

    def _attach_variables(self) -> None:
        """During `fit`, the values are apart from the variables of a stateless model."""
        if backend.is_stateless:
            # The method has had two names.
            (getattr(self.model, "state_sync", None) or self.model.jax_state_sync)()

    def reset(self) -> None:
        backend.clear_windows(self._access)
