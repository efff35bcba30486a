"""The gradient reduction options that the TensorFlow, Keras and JAX wrappers share."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Union

from typing_extensions import Self, TypeAlias

from roundel import _info, _membership, _native
from roundel._arguments import Reduction
from roundel._compression import Compressor
from roundel._process_sets import ProcessSet, id_of

Groups: TypeAlias = Union[int, Sequence[Sequence[Any]], None]
Tensors: TypeAlias = Sequence[Any]
Update: TypeAlias = Callable[[list[Any]], Any]  # Applies reduced gradients.
Skip: TypeAlias = Callable[[], Any]  # Counts a pass that makes no update.

_FIELD_OF_ARGUMENT = {  # The other fields of ReductionPolicy have the names of Horovod's arguments.
    "average_aggregated_gradients": "average_passes",
    "backward_passes_per_step": "passes",
    "gradient_predivide_factor": "predivide",
}


@dataclass
class ReductionPolicy:
    compression: type[Compressor]
    process_set: ProcessSet
    sparse_as_dense: bool = False
    op: int = _native.Average
    predivide: float = 1.0
    groups: Groups = None
    scale_local_gradients: bool = True
    passes: int = 1  # Backward passes that are accumulated for one update.
    average_passes: bool = False
    local_variables: list[Any] = field(default_factory=list)  # Their gradients are not reduced.
    local_layers: Any = None  # None, a Keras layer or a list of layers. It is stored as a list.

    def __post_init__(self) -> None:
        if self.op not in (_native.Average, _native.Sum, _native.Adasum):
            raise ValueError(f"gradients take op Average, Sum or Adasum, not {self.op!r}")
        if self.predivide != 1 and self.op != _native.Average:
            raise ValueError("gradient_predivide_factor needs op=Average")
        if not self.predivide > 0:
            raise ValueError(f"gradient_predivide_factor must be positive, not {self.predivide}")
        check_passes(self.passes)
        if self.op == _native.Adasum and self.average_passes:
            raise ValueError("Adasum does not take average_aggregated_gradients")
        _check_groups(self.groups)
        self.local_layers = _as_layers(self.local_layers)

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        """Builds a policy from the `locals()` of a function that has Horovod's arguments."""
        given = {_FIELD_OF_ARGUMENT.get(name, name): value for name, value in arguments.items()}
        if count := arguments.get("num_groups"):
            warnings.warn("num_groups is the old name of groups", DeprecationWarning, stacklevel=3)
            if given["groups"] is None:
                given["groups"] = count
        return cls(**{each.name: given[each.name] for each in fields(cls) if each.name in given})

    @property
    def reduction(self) -> Reduction:
        return self.op, 1 / self.predivide, self.predivide

    def group_numbers(self, variables: Tensors, positions: Sequence[int]) -> dict[int, int]:
        """Returns the group of each of the variables at these positions, by position."""
        if isinstance(self.groups, int):
            return {each: n * self.groups // len(positions) for n, each in enumerate(positions)}
        numbers = {id(each): n for n, group in enumerate(self.groups or (), 1) for each in group}
        return {each: numbers.get(id(variables[each]), 0) for each in positions}

    def are_local(self, variables: Tensors) -> list[bool]:
        if not self.local_layers and not self.local_variables:
            return [False] * len(variables)
        # Query the layers every time, because a layer creates its weights at its first call.
        weights = [weight for layer in self.local_layers for weight in layer.trainable_weights]
        local = set(map(id, [*weights, *self.local_variables]))
        return [id(variable) in local for variable in variables]

    def communicates(self) -> bool:
        """Whether to reduce. An elastic job with one rank does, because it may grow later."""
        id_of(self.process_set)
        return self.process_set.included() and (_membership.is_elastic() or _info.size() > 1)


def check_passes(passes: int) -> None:
    if not isinstance(passes, int) or passes < 1:
        raise ValueError(f"backward_passes_per_step must be 1 or more, not {passes!r}")


def _as_layers(layers: Any) -> list[Any]:
    if not isinstance(layers, (list, tuple)):
        layers = [] if layers is None else [layers]
    if not all(hasattr(type(layer), "trainable_weights") for layer in layers):
        raise ValueError(f"local_layers must be Keras layers, not {layers!r}")
    return list(layers)


def _check_groups(groups: Groups) -> None:
    if groups is None or (isinstance(groups, int) and groups > 0):
        return
    if not isinstance(groups, list) or not all(isinstance(each, (list, tuple)) for each in groups):
        raise ValueError(f"groups must be a positive count or lists of variables, not {groups!r}")
    listed = [id(variable) for group in groups for variable in group]
    if len(set(listed)) < len(listed):
        raise ValueError("groups lists a variable twice")
