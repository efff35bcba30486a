"""Elastic training with JAX."""

from collections.abc import Callable
from typing import TypeVar

from roundel.common import elastic
from roundel.common.elastic import ObjectState, State
from roundel.jax._order import in_program_order

__all__ = ["JaxState", "ObjectState", "State", "run"]

_Result = TypeVar("_Result")


def run(func: Callable[..., _Result]) -> Callable[..., _Result]:
    """Decorates `func(state, ...)`, so that it is called again whenever the job's ranks change."""
    return elastic.run(in_program_order(func))


class JaxState(ObjectState):
    """An `ObjectState` for pytrees and other picklable values. It waits for them at a commit."""

    # Wait first: an array that is still being computed may fail, and must not be committed.
    commit = in_program_order(ObjectState.commit)
    check_host_updates = in_program_order(ObjectState.check_host_updates)
