"""Gives reduced gradients a graph that spans the ranks, after `backward(create_graph=True)`.

A graph that only ended in an allreduce would not do. `torch.autograd.grad` would then return each
rank's own share of a Hessian-vector product, and no optimizer's hook would reduce that.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from roundel._compat import zip_strict
from roundel._process_sets import ProcessSet
from roundel.torch._autograd import collectives


def attach_graph(
    values: Sequence[torch.Tensor],
    shares: Sequence[torch.Tensor | None],
    params: Sequence[torch.Tensor],
    members: ProcessSet,
) -> Sequence[torch.Tensor]:
    """Returns `values`, made differentiable as the members' average of `shares`.

    Args:
        shares: This rank's terms, with their graphs. None stands for a constant.
        params: The leaves that all members hold replicas of, in the same order.
    """
    replicated = set(params)
    others = [leaf for leaf in _leaves_of(shares) if leaf not in replicated]
    apply: Any = _Average.apply
    with torch.enable_grad():
        return list(apply(list(values), list(shares), members, len(params), *params, *others))


class _Average(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, values: Any, shares: Any, members: ProcessSet, count: int, *leaves: torch.Tensor
    ) -> Any:
        ctx.shares, ctx.members, ctx.leaves, ctx.count = shares, members, leaves, count
        return tuple(each.detach() for each in values)

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        members, leaves, count = ctx.members, ctx.leaves, ctx.count
        means = _average([each.to_dense() for each in upstream], members)
        pairs = [pair for pair in zip_strict(ctx.shares, means) if pair[0] is not None]
        own = _differentiate(pairs, leaves)
        dense = [each.to_dense() for each in own[:count]]
        reduced = _average([each.detach() for each in dense], members)
        if torch.is_grad_enabled():
            shares = [each if each.requires_grad else None for each in dense]
            reduced = attach_graph(reduced, shares, leaves[:count], members)
        return (None, None, None, None, *reduced, *own[count:])


def _average(tensors: list[torch.Tensor], members: ProcessSet) -> Sequence[torch.Tensor]:
    return collectives.grouped_allreduce(tensors, name="second derivatives", process_set=members)


def _differentiate(
    pairs: Sequence[tuple[torch.Tensor, torch.Tensor]], leaves: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    """Returns the vector-Jacobian product of (output, vector) pairs for each leaf."""
    inputs = [each for each in leaves if each.requires_grad]
    found: dict[torch.Tensor, Any] = {}
    if pairs and inputs:
        outputs, vectors = zip_strict(*pairs)
        products = torch.autograd.grad(
            outputs,
            inputs,
            vectors,
            retain_graph=True,
            create_graph=torch.is_grad_enabled(),
            allow_unused=True,
        )
        found = dict(zip_strict(inputs, products))
    return [torch.zeros_like(each) if found.get(each) is None else found[each] for each in leaves]


def _leaves_of(tensors: Iterable[torch.Tensor | None]) -> list[torch.Tensor]:
    pending: list[Any] = [each.grad_fn for each in tensors if each is not None]
    seen, leaves = {None}, []
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
            if hasattr(node, "variable"):
                leaves.append(node.variable)
    return leaves
