"""The static parameters of one collective, which the JAX primitive carries."""

from __future__ import annotations

import numbers
import operator
from dataclasses import dataclass
from typing import Any

from roundel import _native
from roundel._arguments import checked_name
from roundel._process_sets import ProcessSet, id_of

ROW_WISE = (_native.ALLGATHER, _native.ALLTOALL, _native.REDUCESCATTER)


@dataclass(frozen=True)
class Call:
    """Validates what it can at trace time, because the runtime sees a call only when it runs."""

    collective: int
    name: str | None
    process_set: ProcessSet
    timeout: float | None
    op: int = _native.Average
    prescale: float = 1.0
    postscale: float = 1.0
    peer: int = 0  # The root of a broadcast, or the other rank of a send or receive.
    # Each allgather result's row count, if members are known to contribute unequal shares.
    gathered_rows: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        id_of(self.process_set)
        checked_name(self.name)
        if self.timeout is not None and not _checked_number("timeout", self.timeout) >= 0:
            raise ValueError(f"timeout is {self.timeout}; it must be 0 or more seconds")
        _checked_number("prescale_factor", self.prescale)
        _checked_number("postscale_factor", self.postscale)
        for what, number in (("op", self.op), ("a rank", self.peer)):
            if not isinstance(number, numbers.Integral):
                raise TypeError(f"{what} must be an int that is not traced, not {number!r}")
            if not -(2**31) <= operator.index(number) < 2**31:
                raise ValueError(f"{what} must be within 32 bits, not {number}")

    @property
    def details(self) -> Any:
        """The per-collective argument in the form that `Collectives` expects."""
        if self.collective in (_native.ALLREDUCE, _native.REDUCESCATTER):
            return (self.op, self.prescale, self.postscale)
        return None if self.collective in (*ROW_WISE, _native.BARRIER) else self.peer

    def result_shape(self, index: int, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Returns the shape of result `index`, assuming that all members pass the same shape."""
        if self.collective not in (_native.ALLGATHER, _native.REDUCESCATTER):
            return shape
        member, members = self.process_set.rank() or 0, len(self.process_set.ranks)
        if self.collective == _native.REDUCESCATTER:
            rows = shape[0] // members + (member < shape[0] % members)
        else:
            rows = self.gathered_rows[index] if self.gathered_rows else shape[0] * members
        return (rows, *shape[1:])


def _checked_number(what: str, value: object) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{what} must be a number that is not an array, not {value!r}")
    return float(value)
