"""Runs the rounds of the runtime's reducer for the optimizers of one process set.

A rank runs one round after the last backward pass of an accumulation window. In `synchronize` or
`step`, it runs rounds until every rank has reached that call, so a rank with fewer backward passes
joins the others' remaining reductions from there.

All optimizers of a process set share the rounds. Otherwise a rank in one optimizer's `step` could
not take part in reductions for another optimizer's backward pass.
"""

import contextlib
import enum
import warnings
import weakref
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from roundel import _info, _native
from roundel._compat import zip_strict
from roundel._compression import split_compression
from roundel._objects import allgather_object, broadcast_object
from roundel._process_sets import ProcessSet, id_of
from roundel._waiting import synchronize_all
from roundel.common.exceptions import HorovodInternalError, MismatchError
from roundel.torch import _graphs
from roundel.torch._autograd import collectives
from roundel.torch._gradient import DENSE, Gradient
from roundel.torch._overlap import find_overlapping
from roundel.torch._second_order import attach_graph

_NAME = "gradients of this step"
_LATE = 1 << 32  # Greater than any rank.


class Phase(enum.IntEnum):
    BACKWARD = 0
    SYNCHRONIZE = 1
    STEP = 2


class Flags(NamedTuple):
    """What a rank tells the others in a round. It learns each flag's lowest and highest value."""

    phase: int = Phase.BACKWARD
    optimizer: int = 0
    rank_unless_late: int = 0  # The lowest is a rank that had its gradients in time, if any did.
    has_discarded: int = False
    has_graph: int = False  # A gradient is from `backward(create_graph=True)`.


def _receive(gradients: Iterable[Gradient], is_dropped: bool) -> None:
    """With `is_dropped`, the program has cleared this round's gradients, and they stay None."""
    with torch.no_grad():
        for each in gradients:
            stays_none = is_dropped and each.param.grad is None
            each.receive()
            if stays_none:
                each.param.grad = None
                _native.gradients_reset([each])


class Rounds:
    def __init__(self, process_set: ProcessSet) -> None:
        self.process_set = process_set
        self.has_discarded = False  # Reduced gradients were cleared since the last round.
        self.gradients = weakref.WeakValueDictionary[int, Gradient]()  # By index in the reducer.
        # Those that were reduced too late for this rank to clip or unscale them.
        self.late = weakref.WeakSet[Gradient]()
        self.reducer = _native.reducer_create(collectives._framework, _NAME)
        self._unused_indices: list[int] = []
        self._offered: list[Gradient] | None = None  # None between rounds.
        self._has_graph = False

    def add(self, gradient: Gradient, group: int) -> None:
        """Registers a gradient under its current name and options."""
        options = gradient.options
        reduction = (options.op, 1 / options.predivide, options.predivide)
        gradient.unregister()
        dtype, _ = split_compression(options.compression)
        gradient.index = _native.reducer_add(self.reducer, gradient.name, reduction, group, dtype)
        self.gradients[gradient.index] = gradient
        gradient.unregister = weakref.finalize(
            gradient, self._unused_indices.append, gradient.index
        )

    def offer(self, gradients: Iterable[Gradient]) -> list[Gradient]:
        """Starts to reduce those that exist, and returns all that this round has so far."""
        if self._offered is None:
            _native.reducer_reset(self.reducer, id_of(self.process_set))
            while self._unused_indices:
                _native.reducer_remove(self.reducer, self._unused_indices.pop())
            self._offered, self._has_graph = [], False
        try:
            if unchecked := self._send(gradients, self._offered, are_checked=False):
                overlapping = find_overlapping(unchecked)
                for each in filter(overlapping.__contains__, unchecked):
                    self._send_one(each, self._offered, in_place=False)
                self._send(unchecked, self._offered, are_checked=True)
        except BaseException:
            self.abandon()
            raise
        return self._offered

    def end_if_dropped(self) -> None:
        """Ends the round of a backward pass that failed, if its gradients were set to None."""
        if any(each.param.grad is None for each in _native.gradients_modified(self._offered or ())):
            self.run((), Flags())

    def run(
        self, ready: Iterable[Gradient], own: Flags, is_late: bool = False
    ) -> tuple[Flags, Flags]:
        """Reduces `ready`, the offered gradients, and every gradient that another rank has."""
        modified = _native.gradients_modified(self._offered or ())
        changed = [each for each in modified if each.param.grad is not None]
        is_dropped = len(changed) < len(modified)
        self.has_discarded |= is_dropped
        offered = self.offer(ready)
        rank = _info.rank() + is_late * _LATE
        own = own._replace(
            rank_unless_late=rank, has_discarded=self.has_discarded, has_graph=self._has_graph
        )
        self.has_discarded = False
        try:
            *extremes, wanted = _native.reducer_agree(self.reducer, own)
            lowest, highest = map(Flags._make, extremes)
            if highest.has_discarded:
                self._notice_zeroed()  # Only now, because reading the values makes the host wait.
                own = own._replace(has_discarded=own.has_discarded or self.has_discarded)
                self.has_discarded = False
            for index, form in wanted:
                if (gradient := self.gradients[index]).sent is None:
                    offered.append(gradient)
                gradient.send(self.reducer, form)
            _native.reducer_finish(self.reducer)
            if others := _native.gradients_end_send(offered):
                _receive(others, is_dropped)
        except BaseException:
            self.abandon()
            raise
        self._offered = None
        _graphs.note_reduced(offered)
        if highest.has_graph:
            self._attach_graph(offered)
        if offered and lowest.phase < own.phase:
            # Mark every gradient, because clipping one depends on all the others.
            self.late.update(self.gradients.values())
        self._check(own, lowest, highest)
        if changed:
            raise RuntimeError(
                f'the gradient of "{changed[0].name}" was changed while it was being reduced. '
                "Change it after backward() has returned, not from a hook. If backward() has "
                "raised, clear the gradients with optimizer.zero_grad()"
            )
        return lowest, highest

    def abandon(self) -> None:
        """Cancels the reductions in flight."""
        offered, self._offered = self._offered or (), None
        with contextlib.suppress(HorovodInternalError, ValueError):
            _native.reducer_reset(self.reducer, id_of(self.process_set))
        with contextlib.suppress(HorovodInternalError, ValueError):
            synchronize_all([each.handle for each in offered if each.handle is not None], 0)
        for gradient in offered:
            gradient.sent = gradient.handle = gradient.pending = gradient.share = None

    def update_late_ranks(
        self, gradients: Collection[Gradient], lowest: Flags, highest: Flags
    ) -> None:
        """Copies the gradients from a rank that had them in time to clip or unscale them."""
        if highest.rank_unless_late < _LATE:
            return
        source, own = lowest.rank_unless_late % _LATE, None
        if _info.rank() == source:
            # Move to the CPU, or the pickle would refer to this rank's GPU.
            grads = [each.param.grad for each in gradients]
            own = [None if grad is None else grad.detach().cpu() for grad in grads]
        received = broadcast_object(own, source, _NAME, self.process_set)
        with torch.no_grad():
            for gradient, grad in zip_strict(gradients, received):
                gradient.set_result(None if grad is None else grad.to(gradient.param.device))
        self.late.difference_update(gradients)

    def notice_clearing(self, gradients: Iterable[Gradient]) -> None:
        """Treats those that the program has dropped or zeroed as `optimizer.zero_grad()` does."""
        for each in gradients:
            if (each.has_local_part or each.awaits_step()) and each.was_cleared():
                self.has_discarded |= each.awaits_step()
                _native.gradients_reset([each])

    def _send(
        self, gradients: Iterable[Gradient], offered: list[Gradient], are_checked: bool
    ) -> list[Gradient]:
        """Returns those that may overlap, unsent, unless they have been checked for that."""
        indices, tensors, others, rest = _native.gradients_begin_send(
            gradients, offered, are_checked
        )
        for each in others:
            self._send_one(each, offered)
        _native.reducer_ready(self.reducer, indices, tensors, DENSE)
        return rest

    def _send_one(self, gradient: Gradient, offered: list[Gradient], in_place: bool = True) -> None:
        if (grad := gradient.param.grad) is None:
            self.notice_clearing([gradient])
        elif gradient.sent is None:
            offered.append(gradient)
            self._has_graph |= grad.requires_grad
            gradient.offer(self.reducer, in_place)

    def _notice_zeroed(self) -> None:
        """A gradient may be zero by nature, so it counts only if all of its optimizer's are."""
        waiting = [each for each in self.gradients.values() if each.awaits_step()]
        intact = {each.owner for each in waiting if not each.was_cleared()}
        self.notice_clearing(each for each in waiting if each.owner not in intact)

    def _attach_graph(self, reduced: Sequence[Gradient]) -> None:
        shares = {each: each.share for each in sorted(reduced, key=lambda each: each.name)}
        for each in reduced:
            each.share = None
        if any(each.options.op not in (_native.Average, _native.Sum) for each in reduced):
            warnings.warn(
                "the reduced gradients have no graph: create_graph=True needs op=Average or Sum",
                RuntimeWarning,
                stacklevel=2,
            )
            return
        params = [each.param for each in shares]
        values: list[Any] = [param.grad for param in params]
        results = attach_graph(values, list(shares.values()), params, self.process_set)
        for each, result in zip_strict(shares, results):
            each.param.grad = result
            each.set_result(result)

    def _check(self, own: Flags, lowest: Flags, highest: Flags) -> None:
        skips_differ = lowest.has_discarded != highest.has_discarded
        if not skips_differ and (lowest.optimizer == highest.optimizer or not lowest.phase):
            return
        by_rank = dict(allgather_object((_info.rank(), own), _NAME, self.process_set))
        ranks = [rank for rank, flags in by_rank.items() if flags.has_discarded]
        if 0 < len(ranks) < len(by_rank):
            raise MismatchError(
                f"ranks {ranks} cleared their gradients after backward() while the others did not, "
                "so their gradients are of different batches. All ranks must skip the same steps",
                ranks=ranks,
            )
        if lowest.optimizer == highest.optimizer or not lowest.phase:
            return
        numbers = {rank: flags.optimizer for rank, flags in by_rank.items()}
        raise MismatchError(
            f"the optimizers differ: by rank, those that are to step are number {numbers}",
            ranks=numbers,
        )
