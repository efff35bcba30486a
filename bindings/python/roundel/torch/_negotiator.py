"""Makes ranks agree on which gradients to reduce, even if their backward passes differ.

Negotiation runs in rounds. A rank runs one round after the last backward pass of an accumulation
window. In `synchronize` or `step`, it runs rounds until every rank has reached that call, so a rank
with fewer backward passes joins the others' remaining reductions from there. In each round, ranks
allgather a checksum of the gradients that they send. If the checksums differ, all send the union.

All optimizers of a process set share the rounds. Otherwise a rank in one optimizer's `step` could
not take part in reductions for another optimizer's backward pass.
"""

import contextlib
import enum
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from roundel import _info, _job
from roundel._objects import allgather_object, arrays, broadcast_object
from roundel._process_sets import ProcessSet
from roundel._waiting import synchronize_all
from roundel.common.exceptions import HorovodInternalError, MismatchError
from roundel.torch._gradient import Gradient, Layout
from roundel.torch._sparse import WAIT_ON_HOST

# Waking the runtime costs more than sending a small gradient, so gradients go in batches.
_BATCH_BYTES = 2 << 20
_NAME = "gradients of this step"


class Phase(enum.IntEnum):
    BACKWARD = 0
    SYNCHRONIZE = 1
    STEP = 2


class RankStatus(NamedTuple):
    """One rank's row in a round's allgather."""

    rank: int
    phase: int
    optimizer: int
    checksum: int
    has_discarded: int
    is_late: int
    needs_replica_check: int


class Negotiator:
    """Runs the rounds of one process set, from backward hooks and from optimizer calls."""

    def __init__(self, process_set: ProcessSet) -> None:
        self.process_set = process_set
        self.gradients: weakref.WeakValueDictionary[str, Gradient] = weakref.WeakValueDictionary()
        self.has_discarded = False  # zero_grad() dropped reduced gradients since the last round.
        self._epoch = _job.epoch
        self._queued: list[Gradient] = []
        self._queued_bytes = 0
        self._in_flight: dict[Gradient, Layout] = {}

    def enqueue(self, gradients: Iterable[Gradient]) -> None:
        """Queues dense gradients during backward, and sends them once a batch is full."""
        for gradient in gradients:
            grad = gradient.param.grad
            if grad is not None and not grad.is_sparse:
                self._queued.append(gradient)
                self._queued_bytes += grad.nbytes
        if self._queued_bytes >= _BATCH_BYTES:
            queued, self._queued, self._queued_bytes = self._queued, [], 0
            self._send({each: each.layout() for each in queued})

    def run_round(
        self,
        ready: Iterable[Gradient] = (),
        phase: Phase = Phase.BACKWARD,
        optimizer: int = 0,
        *,
        is_late: bool = False,
        needs_replica_check: bool = False,
    ) -> list[RankStatus]:
        """Reduces `ready`, the queued gradients, and every gradient that another rank sends."""
        own = {
            each: each.layout()
            for each in dict.fromkeys((*self._queued, *ready))
            if each.param.grad is not None
        }
        own |= self._in_flight
        self._queued, self._queued_bytes = [], 0
        changed = [each.name for each in self._in_flight if each.was_modified()]
        checksum = sum(each.name_hash * (1 + 2 * a + b) for each, (a, b) in own.items()) % 2**63
        flags = (self.has_discarded, is_late, needs_replica_check)
        own_status = RankStatus(_info.rank(), phase, optimizer, checksum, *flags)
        self.has_discarded = False

        with self._completing() as sent:
            # Sparse gradients wait for the allgather, because another rank may have them dense.
            self._send({each: own[each] for each in own if not own[each].sparse_dimensions})
            table = arrays.allgather(np.array([own_status], np.int64), _NAME, self.process_set)
            statuses = [RankStatus(*row) for row in table.tolist()]
            all_agree = all(status.checksum == checksum for status in statuses)
            self._send(own if all_agree else self._union_over_ranks(own))
        if sent and min(status.phase for status in statuses) < phase:
            # Mark every gradient, because clipping one depends on all the others.
            for gradient in self.gradients.values():
                gradient.is_late = True

        _check_statuses(statuses)
        if changed:
            raise RuntimeError(
                f'the gradient of "{changed[0]}" was changed while it was being reduced. '
                "Change it after backward() has returned, not from a hook"
            )
        return statuses

    def update_late_ranks(self, gradients: Sequence[Gradient], statuses: list[RankStatus]) -> None:
        """Copies the gradients from a rank that had them in time to clip or unscale them."""
        source = min(statuses, key=lambda status: status.is_late).rank
        own = None
        if _info.rank() == source:
            # Move to the CPU, or the pickle would refer to this rank's GPU.
            own = [None if each.param.grad is None else each.param.grad.cpu() for each in gradients]
        received = broadcast_object(own, source, _NAME, self.process_set)
        with torch.no_grad():
            for gradient, grad in zip(gradients, received, strict=True):
                gradient.set_result(None if grad is None else grad.to(gradient.param.device))
                gradient.is_late = False

    def drop_stale_step(self) -> None:
        """Discards the step in progress if an abort, join or shutdown has ended it on all ranks."""
        if self._epoch == _job.epoch:
            return
        self._epoch = _job.epoch
        with contextlib.suppress(HorovodInternalError, ValueError), self._completing():
            pass
        self._queued, self._queued_bytes, self.has_discarded = [], 0, False
        for gradient in self.gradients.values():
            gradient.reset()

    def _union_over_ranks(self, own: dict[Gradient, Layout]) -> dict[Gradient, Layout]:
        layouts: dict[str, Layout] = {}
        named = {each.name: layout for each, layout in own.items()}
        for theirs in allgather_object(named, _NAME, self.process_set):
            for name, layout in theirs.items():
                layouts[name] = Layout._make(map(min, layout, layouts.get(name, layout)))
        known = {name: self.gradients.get(name) for name in layouts}
        unknown = [name for name, gradient in known.items() if gradient is None]
        missing = allgather_object((_info.rank(), unknown), _NAME, self.process_set)
        for rank, names in missing:
            if names:
                raise MismatchError(
                    f'gradient "{names[0]}": the parameters differ: rank {rank} does not have it. '
                    "All ranks must make the same optimizers in the same order",
                    name=names[0],
                    ranks=[rank],
                )
        return {gradient: layouts[name] for name, gradient in known.items() if gradient}

    def _send(self, layouts: dict[Gradient, Layout]) -> None:
        for gradient, layout in layouts.items():
            if gradient.handle is None:
                gradient.send(layout)
                self._in_flight[gradient] = layout

    @contextlib.contextmanager
    def _completing(self) -> Iterator[dict[Gradient, Layout]]:
        """On exit, waits for all reductions in flight, or cancels them after an error."""
        sent = self._in_flight
        try:
            yield sent
            has_sparse = any(layout.sparse_dimensions for layout in sent.values())
            handles = (each.handle for each in sent if each.handle is not None)
            results = synchronize_all(handles, WAIT_ON_HOST if has_sparse else None)
            with torch.no_grad():
                for gradient, result in zip(sent, results, strict=True):
                    gradient.receive(result)
        except BaseException:
            with contextlib.suppress(HorovodInternalError, ValueError):
                synchronize_all((each.handle for each in sent if each.handle is not None), 0)
            raise
        finally:
            self._in_flight = {}
            for gradient in sent:
                gradient.clear_pending()


def _check_statuses(statuses: Sequence[RankStatus]) -> None:
    discarded = [status.rank for status in statuses if status.has_discarded]
    if 0 < len(discarded) < len(statuses):
        raise MismatchError(
            f"ranks {discarded} called zero_grad() after backward() while the others did not, so "
            "their gradients are of different batches. All ranks must skip the same steps",
            ranks=discarded,
        )
    numbers = {status.rank: status.optimizer for status in statuses}
    if min(status.phase for status in statuses) > Phase.BACKWARD and len(set(numbers.values())) > 1:
        raise MismatchError(
            f"the optimizers differ: by rank, those that are to step are number {numbers}",
            ranks=numbers,
        )
