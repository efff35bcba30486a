"""Elastic training with JAX. docs/elastic.md is the manual."""

from collections.abc import Callable
from typing import TypeVar

from roundel.common import elastic
from roundel.common.elastic import ObjectState, State
from roundel.jax._order import in_turn

__all__ = ["JaxState", "ObjectState", "State", "run"]

_Result = TypeVar("_Result")


def run(func: Callable[..., _Result]) -> Callable[..., _Result]:
    """Decorates `func(state, ...)`, so that it is called again whenever the job's ranks change."""
    return elastic.run(in_turn(func))


class JaxState(ObjectState):
    """Each keyword becomes an attribute: a pytree, or anything else that pickles."""

    # An array that is still being computed may yet fail, and must not replace the last commit.
    commit = in_turn(ObjectState.commit)
    check_host_updates = in_turn(ObjectState.check_host_updates)
