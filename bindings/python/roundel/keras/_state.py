"""Lists, builds and commits the variables of a model and its optimizer."""

from typing import Any

from roundel._commit import Commit
from roundel._compat import zip_strict
from roundel._objects import allgather_object
from roundel._process_sets import ProcessSet
from roundel._variables import VariableState
from roundel.keras._loader import backend
from roundel.keras._mixins import build, is_built


def variables_of(model: Any, *optimizers: Any) -> list[Any]:
    """Lists weights and optimizer variables, but not random seeds, which should differ by rank."""
    variables = list(model.weights)
    for slots in (each.variables for each in optimizers if each is not None):
        variables += slots if isinstance(slots, list) else slots()
    return variables


def build_on_all_ranks(model: Any, optimizer: Any, members: ProcessSet) -> bool:
    """Builds the optimizer if any rank has built it. Returns whether all models are built."""
    own = (bool(model.built), optimizer is not None and is_built(optimizer))
    models, optimizers = zip_strict(*allgather_object(own, "built", members))
    if all(models) and any(optimizers) and optimizer is not None and not own[1]:
        build(optimizer, model.trainable_weights)
    return all(models)


class KerasState(VariableState):
    """An `ObjectState` that also holds a built model and an optimizer, by default the model's."""

    def __init__(self, model: Any, optimizer: Any = None, **kwargs: Any) -> None:
        if not model.built:
            raise ValueError("the model must be built first, as by model.build(input_shape)")
        self.model = model
        self.optimizer = getattr(model, "optimizer", None) if optimizer is None else optimizer
        # Build now, so that a new worker has variables to sync into.
        if self.optimizer is not None:
            build(self.optimizer, model.trainable_weights)
        # A failed stateless step invalidates all its inputs, so the seeds need a commit too.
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

    def _export_commit(self) -> Commit:
        commit = super()._export_commit()
        commit.own["seeds"] = self._seeds._saved_values
        return commit

    def _import_commit(self, commit: Commit) -> None:
        self._seeds._saved_values = commit.own["seeds"]
        super()._import_commit(commit)

    def _attach_variables(self) -> None:
        """Writes back the values that a stateless model holds outside its variables in `fit`."""
        if backend.is_stateless:
            # The method's name depends on the Keras version.
            (getattr(self.model, "state_sync", None) or self.model.jax_state_sync)()

    def reset(self) -> None:
        backend.clear_accumulators(self._access)
