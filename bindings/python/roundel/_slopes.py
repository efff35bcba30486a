"""The derivatives of an allreduce with Min, Max or Product, for any framework."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from roundel import _native
from roundel._compat import zip_strict

NONLINEAR_OPS = (_native.Min, _native.Max, _native.Product)
ADASUM_HAS_NO_GRADIENT = "an allreduce with op=Adasum has no gradient; give it a constant"


class Arithmetic(NamedTuple):
    """What a framework must supply besides its tensors' operators."""

    allreduce: Callable[[list[Any], int], Sequence[Any]]  # Takes tensors and an op.
    where: Callable[[Any, Any, Any], Any]
    equal: Callable[[Any, Any], Any]
    cast_like: Callable[[Any, Any], Any]
    ones_like: Callable[[Any], Any]
    zeros_like: Callable[[Any], Any]


def slopes(math: Arithmetic, op: int, inputs: list[Any]) -> list[Any]:
    """Returns the derivative of each element of the result by this member's element.

    All members must call it. Give it wide floats, because a product may leave a narrow range.
    """
    if op == _native.Product:
        return _products_of_others(math, inputs)
    # Members that tie share the gradient equally, as in each framework's own reductions.
    wins = [
        math.cast_like(math.equal(own, best) | (_is_nan(math, own) & _is_nan(math, best)), own)
        for own, best in zip_strict(inputs, math.allreduce(inputs, op))
    ]
    return [own / count for own, count in zip_strict(wins, math.allreduce(wins, _native.Sum))]


def _products_of_others(math: Arithmetic, inputs: list[Any]) -> list[Any]:
    """Divides the product by this member's factor. Zeros are left out of it, and counted."""
    factors, counts, zeros = [], [], []
    for own in inputs:
        is_zero = math.equal(own, math.zeros_like(own))
        factors.append(math.where(is_zero, math.ones_like(own), own))
        counts.append(math.cast_like(is_zero, own))
        zeros.append(math.where(is_zero, own, math.zeros_like(own)))
    products = math.allreduce(factors, _native.Product)
    totals = math.allreduce([*counts, *zeros], _native.Sum)
    results = []
    for index, factor in enumerate(factors):
        one, zero = math.ones_like(factor), math.zeros_like(factor)
        count = totals[index] - counts[index]
        # Another member's only zero is multiplied in as a variable, for the second derivative.
        rest = math.where(math.equal(count, one), totals[len(inputs) + index] - zeros[index], zero)
        results.append(products[index] / factor * math.where(math.equal(count, zero), one, rest))
    return results


def _is_nan(math: Arithmetic, tensor: Any) -> Any:
    return ~math.equal(tensor, tensor)
