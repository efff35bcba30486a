"""How ranks agree on which gradients to reduce, although their backward passes may differ.

They do so in rounds. A rank takes one round at the end of each backward that makes gradients due.
In `synchronize` or `step` it takes rounds until all ranks have come that far, so a rank that has
run fewer backward passes, or none, serves the others' from there. In a round, each rank says which
gradients it is sending; mostly a checksum shows that these are the same, and otherwise all send
the union.

All optimizers of a process set share the rounds. With rounds of their own, a rank in one's `step`
could not serve another's backward.
"""

import contextlib
import enum
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from roundel import _job, _place
from roundel._objects import allgather_object, arrays, broadcast_object
from roundel._process_sets import ProcessSet
from roundel._waiting import synchronize_all
from roundel.common.exceptions import HorovodInternalError, MismatchError
from roundel.torch._gradient import Form, Gradient
from roundel.torch._sparse import UNTIL_DONE

_BURST_BYTES = 2 << 20
"""Waking the runtime costs more than sending a small gradient, so those wait for company."""
_NAME = "gradients of this step"


class Phase(enum.IntEnum):
    BACKWARD = 0
    SYNCHRONIZE = 1
    STEP = 2


class Roll(NamedTuple):
    """What one rank says in a round."""

    rank: int
    phase: int
    optimizer: int
    checksum: int
    has_discarded: int
    is_late: int
    is_unchecked: int


class Exchange:
    """The rounds of one process set."""

    def __init__(self, process_set: ProcessSet) -> None:
        self.process_set = process_set
        self.gradients: weakref.WeakValueDictionary[str, Gradient] = weakref.WeakValueDictionary()
        self.has_discarded = False
        """Whether `zero_grad` has dropped reduced gradients since the last round."""
        self._epoch = _job.epoch
        self._held: list[Gradient] = []
        self._held_bytes = 0
        self._in_flight: dict[Gradient, Form] = {}

    def send_soon(self, gradients: Iterable[Gradient]) -> None:
        """While backward runs."""
        for gradient in gradients:
            grad = gradient.param.grad
            if grad is not None and not grad.is_sparse:
                self._held.append(gradient)
                self._held_bytes += grad.nbytes
        if self._held_bytes >= _BURST_BYTES:
            held, self._held, self._held_bytes = self._held, [], 0
            for gradient in held:
                self._send(gradient, gradient.form())

    def round(
        self,
        due: Iterable[Gradient] = (),
        phase: Phase = Phase.BACKWARD,
        optimizer: int = 0,
        *,
        is_late: bool = False,
        is_unchecked: bool = False,
    ) -> list[Roll]:
        """Afterwards, `due` and whatever the other ranks have sent are the same on all."""
        own = {
            each: each.form()
            for each in dict.fromkeys((*self._held, *due))
            if each.param.grad is not None
        }
        own |= self._in_flight
        self._held, self._held_bytes = [], 0
        changed = [each.name for each in self._in_flight if each.was_changed()]
        checksum = sum(each.fingerprint * (1 + 2 * a + b) for each, (a, b) in own.items()) % 2**63
        mine = Roll(
            _place.rank(), phase, optimizer, checksum, self.has_discarded, is_late, is_unchecked
        )
        self.has_discarded = False

        with self._finishing() as sent:
            # A sparse one has to wait, since another rank may have it dense.
            self._send_all({each: form for each, form in own.items() if not form.sparse_dimensions})
            table = arrays.allgather(np.array([mine], np.int64), _NAME, self.process_set)
            rolls = [Roll(*row) for row in table.tolist()]
            self._send_all(own if all(r.checksum == checksum for r in rolls) else self._unite(own))
        if sent and min(roll.phase for roll in rolls) < phase:
            # All of them, since clipping one depends on the others.
            for gradient in self.gradients.values():
                gradient.is_late = True

        _check(rolls)
        if changed:
            raise RuntimeError(
                f'the gradient of "{changed[0]}" was changed while it was being reduced. '
                "Change it after backward() has returned, not from a hook"
            )
        return rolls

    def repair(self, gradients: Sequence[Gradient], rolls: Sequence[Roll]) -> None:
        """Gives late ranks the gradients of one that had them in time to clip or unscale them."""
        donor = min(rolls, key=lambda roll: roll.is_late).rank
        own = None
        if _place.rank() == donor:
            # A pickle would name the donor's GPU.
            own = [None if each.param.grad is None else each.param.grad.cpu() for each in gradients]
        given = broadcast_object(own, donor, _NAME, self.process_set)
        with torch.no_grad():
            for gradient, grad in zip(gradients, given, strict=True):
                gradient.adopt(None if grad is None else grad.to(gradient.param.device))
                gradient.is_late = False

    def drop_if_lost(self) -> None:
        """After an abort, a join or a shutdown, the step that was under way is over everywhere."""
        if self._epoch == _job.epoch:
            return
        self._epoch = _job.epoch
        with contextlib.suppress(HorovodInternalError, ValueError), self._finishing():
            pass
        self._held, self._held_bytes, self.has_discarded = [], 0, False
        for gradient in self.gradients.values():
            gradient.forget()

    def _unite(self, own: dict[Gradient, Form]) -> dict[Gradient, Form]:
        forms: dict[str, Form] = {}
        named = {each.name: form for each, form in own.items()}
        for theirs in allgather_object(named, _NAME, self.process_set):
            for name, form in theirs.items():
                forms[name] = Form._make(map(min, form, forms.get(name, form)))
        known = {name: self.gradients.get(name) for name in forms}
        unknown = [name for name, gradient in known.items() if gradient is None]
        lacks = allgather_object((_place.rank(), unknown), _NAME, self.process_set)
        for rank, names in lacks:
            if names:
                raise MismatchError(
                    f'gradient "{names[0]}": the parameters differ: rank {rank} does not have it. '
                    "All ranks must make the same optimizers in the same order",
                    name=names[0],
                    ranks=[rank],
                )
        return {gradient: forms[name] for name, gradient in known.items() if gradient}

    def _send_all(self, forms: dict[Gradient, Form]) -> None:
        for gradient, form in forms.items():
            self._send(gradient, form)

    def _send(self, gradient: Gradient, form: Form) -> None:
        if gradient.handle is None:
            gradient.send(form)
            self._in_flight[gradient] = form

    @contextlib.contextmanager
    def _finishing(self) -> Iterator[dict[Gradient, Form]]:
        """Waits on the way out for all that is in flight, or after an error withdraws it."""
        sent = self._in_flight
        try:
            yield sent
            timeout = UNTIL_DONE if any(form.sparse_dimensions for form in sent.values()) else None
            handles = (each.handle for each in sent if each.handle is not None)
            results = synchronize_all(handles, timeout)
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
                gradient.drop_flight()


def _check(rolls: Sequence[Roll]) -> None:
    discarders = [roll.rank for roll in rolls if roll.has_discarded]
    if 0 < len(discarders) < len(rolls):
        raise MismatchError(
            f"ranks {discarders} called zero_grad() after backward() while the others did not, so "
            "their gradients are of different batches. All ranks must skip the same steps",
            ranks=discarders,
        )
    numbers = {roll.rank: roll.optimizer for roll in rolls}
    if min(roll.phase for roll in rolls) > Phase.BACKWARD and len(set(numbers.values())) > 1:
        raise MismatchError(
            f"the optimizers differ: by rank, those that are to step are number {numbers}",
            ranks=numbers,
        )
