"""Elastic training for any framework: the job continues when it loses or gains workers."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import cloudpickle
from typing_extensions import Concatenate, ParamSpec

from roundel import _info, _recovery
from roundel._commit import Commit, CommitFolder, Progress, get_generators, set_generators
from roundel._objects import broadcast_object

__all__ = ["ObjectState", "State", "run"]

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_AnyState = TypeVar("_AnyState", bound="State")


class State:
    """The training state that survives when the job loses or gains a worker.

    A subclass implements `save`, `restore` and `sync`, and may implement `reset`. Its constructor
    must not communicate, because a worker that joins later runs the constructor alone.
    """

    _elastic_progress = Progress()
    _elastic_steps: int | None = None
    _elastic_folder: CommitFolder | None = None

    def __init__(
        self,
        bcast_object: Callable[[Any], Any] = broadcast_object,
        get_rank: Callable[[], int] = _info.rank,
    ) -> None:
        self._bcast_object = bcast_object
        self._rank = get_rank
        self._reset_callbacks: list[Callable[[], object]] = []

    def commit(self) -> None:
        """Saves the state to roll back to, then checks for host updates. All ranks must call it."""
        _recovery.commit(self)

    def check_host_updates(self) -> None:
        """Raises `HostsUpdatedInterrupt` on all ranks together if workers will join or leave."""
        _recovery.check_for_change()

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        """Adds functions to call before `sync`, each time the job's ranks have changed."""
        self._reset_callbacks.extend(callbacks)

    def on_reset(self) -> None:
        """Calls `reset`, then the registered callbacks."""
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def save(self) -> None:
        """Copies the state locally, without communicating."""
        raise NotImplementedError

    def restore(self) -> None:
        """Rolls back to the saved copy without communicating. The copy must stay unchanged."""
        raise NotImplementedError

    def sync(self) -> None:
        """Copies rank 0's current state to all ranks. `restore` must still work if this fails."""
        raise NotImplementedError

    def reset(self) -> None:
        """Adapts the state to a new rank and size."""

    def _export_commit(self) -> Commit:
        """Call it right after `save`. A subclass adds the copies that its `save` has made."""
        return Commit(self._elastic_progress, {}, {}, get_generators())

    def _import_commit(self, commit: Commit) -> None:
        """A subclass first makes its part of the commit the saved copy."""
        self.restore()
        set_generators(commit.generators)

    def _check_exportable(self) -> None:
        for kind in type(self).__mro__:
            if "save" in vars(kind) and "_export_commit" not in vars(kind):
                raise TypeError(
                    f"a commit must be copied to another process, but Roundel cannot see what "
                    f"{kind.__name__}.save keeps. Give those values to the state as keywords"
                )

    def _is_sharded(self) -> bool:
        """Whether training cannot go on without each rank's own part."""
        return False

    def _reduce_tensor(self, value: object) -> Any:
        """Lets a subclass pickle its framework's tensors as NumPy arrays, which are not copied."""
        return NotImplemented

    def _wait_for_gpu(self) -> None:
        pass


def _copy(value: Any) -> Any:
    try:
        return copy.deepcopy(value)
    except (RuntimeError, TypeError):
        # Some values can be pickled but not deep-copied, such as a loss with an autograd graph.
        return cloudpickle.loads(cloudpickle.dumps(value))


class ObjectState(State):
    """A state in which each keyword argument, with any picklable value, becomes an attribute."""

    def __init__(
        self,
        bcast_object: Callable[[Any], Any] = broadcast_object,
        get_rank: Callable[[], int] = _info.rank,
        **kwargs: Any,
    ) -> None:
        super().__init__(bcast_object, get_rank)
        if taken := [name for name in kwargs if hasattr(type(self), name)]:
            raise ValueError(f"a value cannot be called {taken[0]}, which is a method of the state")
        self._saved_state = _copy(kwargs)
        vars(self).update(kwargs)

    def __getattr__(self, name: str) -> Any:
        """Together with `__setattr__`, tells type checkers that any attribute is allowed."""
        raise AttributeError(f"the state has no value called {name!r}", name=name, obj=self)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)

    def save(self) -> None:
        self._saved_state = _copy(self._current_values())

    def restore(self) -> None:
        vars(self).update(_copy(self._saved_state))

    def sync(self) -> None:
        if self._saved_state:
            vars(self).update(self._bcast_object(self._current_values()))

    def _export_commit(self) -> Commit:
        commit = super()._export_commit()
        commit.own["_values"] = self._saved_state
        return commit

    def _import_commit(self, commit: Commit) -> None:
        if differing := sorted(commit.own["_values"].keys() ^ self._saved_state.keys()):
            raise ValueError(f"only one of the state and its commit has the value {differing[0]}")
        self._saved_state = commit.own["_values"]
        super()._import_commit(commit)

    def _current_values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._saved_state}


def run(
    func: Callable[Concatenate[_AnyState, _Arguments], _Result],
    *,
    is_recoverable: Callable[[Exception], bool] = lambda _: False,
) -> Callable[Concatenate[_AnyState, _Arguments], _Result]:
    """Decorates `func(state, ...)`, so that it is called again whenever the job's ranks change.

    After a failure, `state` is rolled back to its last commit. Every call starts with the same
    state on all ranks, except that under `roundelrun --respawn` each rank gets its own back.

    Args:
        func: The training function, whose first argument is a `State`.
        is_recoverable: Says whether an exception that is not Roundel's stands for a lost rank.
    """

    @functools.wraps(func)
    def elastic(state: _AnyState, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if not isinstance(state, State):
            raise TypeError(f"the first argument must be an elastic State, not {state!r}")
        return _recovery.run_with_recovery(
            lambda: func(state, *args, **kwargs), state, is_recoverable
        )

    return elastic  # type: ignore[return-value]  # Concatenate cannot say that `state` has a name.
