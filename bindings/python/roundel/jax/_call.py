"""One operation on a list of arrays, apart from their values."""

import numbers
import operator
from dataclasses import dataclass
from typing import Any

from roundel import _codes
from roundel._process_sets import ProcessSet, id_of

BY_ROWS = (_codes.ALLGATHER, _codes.ALLTOALL, _codes.REDUCESCATTER)


@dataclass(frozen=True)
class Call:
    """A traced call reaches the runtime only when it runs, so what can be is checked here."""

    collective: int
    name: str | None
    process_set: ProcessSet
    timeout: float | None
    op: int = _codes.Average
    prescale: float = 1.0
    postscale: float = 1.0
    peer: int = 0
    """The root of a broadcast, or the other rank of a send or receive."""
    gathered_rows: tuple[int, ...] | None = None
    """Of each result of an allgather, if it is known that the members give unequal shares."""

    def __post_init__(self) -> None:
        id_of(self.process_set)
        if self.name is not None and not isinstance(self.name, str):
            raise TypeError(f"name must be a str, not {self.name!r}")
        if self.name and "\0" in self.name:
            raise ValueError(f"name {self.name!r} has a null character")
        if self.timeout is not None and not _constant("timeout", self.timeout) >= 0:
            raise ValueError(f"timeout is {self.timeout}; it must be 0 or more seconds")
        _constant("prescale_factor", self.prescale)
        _constant("postscale_factor", self.postscale)
        for what, number in (("op", self.op), ("a rank", self.peer)):
            if not isinstance(number, numbers.Integral):
                raise TypeError(f"{what} must be an int that is not traced, not {number!r}")
            if not -(2**31) <= operator.index(number) < 2**31:
                raise ValueError(f"{what} must be within 32 bits, not {number}")

    @property
    def details(self) -> Any:
        """As `Collectives` has them."""
        if self.collective in (_codes.ALLREDUCE, _codes.REDUCESCATTER):
            return (self.op, self.prescale, self.postscale)
        return None if self.collective in (*BY_ROWS, _codes.BARRIER) else self.peer

    def result_shape(self, index: int, shape: tuple[int, ...]) -> tuple[int, ...]:
        """For the operand at `index`, if the other members give the same shape."""
        if self.collective not in (_codes.ALLGATHER, _codes.REDUCESCATTER):
            return shape
        place, members = self.process_set.rank() or 0, len(self.process_set.ranks)
        if self.collective == _codes.REDUCESCATTER:
            rows = shape[0] // members + (place < shape[0] % members)
        else:
            rows = self.gathered_rows[index] if self.gathered_rows else shape[0] * members
        return (rows, *shape[1:])


def _constant(what: str, value: object) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{what} must be a number that is not an array, not {value!r}")
    return float(value)
