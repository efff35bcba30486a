"""Broadcasts and commits TensorFlow or Keras variables by copying them through NumPy."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from roundel import _info
from roundel._commit import Commit
from roundel._compat import zip_strict
from roundel._numpy_adapter import Array
from roundel._objects import allgather_object, arrays
from roundel._process_sets import ProcessSet, global_process_set
from roundel.common.elastic import ObjectState
from roundel.common.exceptions import MismatchError


class Access(NamedTuple):
    read: Callable[[Any], Array]
    write: Callable[[Any, Any], object]
    evaluate: Callable[[Any], Any] = lambda tensor: tensor  # A v1 session has to run the tensor.


EAGER = Access(lambda variable: variable.numpy(), lambda variable, value: variable.assign(value))


def broadcast_values(
    variables: Sequence[Any], access: Access, root_rank: int, members: ProcessSet
) -> None:
    counts = dict(allgather_object((_info.rank(), len(variables)), "variables", members))
    if differing := [rank for rank, n in counts.items() if n != counts.get(root_rank, n)]:
        raise MismatchError(
            f"rank {root_rank} has {counts[root_rank]} variables to broadcast, "
            f"but rank {differing[0]} has {counts[differing[0]]}",
            name="variables",
            ranks=differing,
        )
    for index, variable in enumerate(variables):
        value = np.asarray(access.read(variable))
        value = arrays.broadcast(value, root_rank, f"variables.{index}", members)
        if _info.rank() != root_rank:
            access.write(variable, value)


class VariableState(ObjectState):
    """An elastic state that holds a fixed list of variables, as well as picklable values."""

    def __init__(self, variables: Sequence[Any], access: Access, values: dict[str, Any]) -> None:
        super().__init__(**values)
        self._variables = list(variables)
        self._access = access
        self.save()

    def save(self) -> None:
        self._saved_values = [np.array(self._access.read(each)) for each in self._variables]
        super().save()

    def restore(self) -> None:
        for variable, value in zip_strict(self._variables, self._saved_values):
            self._access.write(variable, value.copy())  # The variable may alias the array.
        super().restore()

    def sync(self) -> None:
        broadcast_values(self._variables, self._access, 0, global_process_set)
        super().sync()

    def _export_commit(self) -> Commit:
        commit = super()._export_commit()
        commit.replicated["variables"] = self._saved_values
        return commit

    def _import_commit(self, commit: Commit) -> None:
        self._saved_values = commit.replicated["variables"]
        super()._import_commit(commit)
