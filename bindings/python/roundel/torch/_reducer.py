"""Decides when one optimizer's gradients are reduced."""

from __future__ import annotations

import itertools
import warnings
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch._compile import _disable_dynamo as no_dynamo

from roundel import _native
from roundel.torch._gradient import Gradient, ReductionOptions
from roundel.torch._guard import Guard
from roundel.torch._hooks import Hooks
from roundel.torch._nesting import parameters_of
from roundel.torch._rounds import Flags, Phase

_hooks_by_ranks: dict[tuple[int, ...], Hooks] = {}


class Reducer:
    """One optimizer's gradients. Their hooks are removed once no `Reducer` holds them."""

    def __init__(
        self,
        options: ReductionOptions,
        optimizer: Any,
        names: Mapping[torch.Tensor, str],
        groups: Sequence[Sequence[torch.Tensor]],
    ) -> None:
        self.passes_per_step = 1
        self.is_paused = False
        self.is_final_pass = False  # The running backward pass ends an accumulation window.
        ranks = tuple(options.process_set.ranks)
        self._hooks = _hooks_by_ranks[ranks] = _hooks_by_ranks.get(ranks) or Hooks(
            options.process_set
        )
        self._rounds = self._hooks.rounds
        self._number = self._hooks.owner_count = self._hooks.owner_count + 1
        self._hooks.owners[self._number] = self
        self._options = options
        self._optimizer = weakref.proxy(optimizer)
        self._names = names
        # Both dicts are keyed by the `id` of the parameter.
        self._group_of = {id(each): n for n, group in enumerate(groups, 1) for each in group}
        self._gradients: dict[int, Gradient] = {}
        self._params: tuple[torch.Tensor, ...] = ()
        self._positions = itertools.count()
        self._guard = Guard(options.process_set)
        self.refresh_parameters()

    def refresh_parameters(self) -> None:
        """Hooks new parameters, frozen ones included, because unfreezing triggers no callback."""
        # The first optimizer's set may have been removed, and added again for this optimizer.
        if self._options.process_set.process_set_id is not None:
            self._rounds.process_set = self._options.process_set
        lists = [group["params"] for group in self._optimizer.param_groups]
        if not _native.are_identical(lists, self._params):
            params, known = tuple(parameters_of(self._optimizer)), self._gradients
            self._params = params
            self._gradients = {
                id(each): known.get(id(each)) or self._track(each) for each in params
            }

    @no_dynamo
    def set_window(self, passes_per_step: int, is_paused: bool) -> None:
        self._hooks.catch_up()  # A backward pass that failed still counts under the old settings.
        self.passes_per_step, self.is_paused = passes_per_step, is_paused

    def adopt(self, gradient: Gradient, name: str | None = None) -> bool:
        """Makes this optimizer the gradient's owner. Without a name, only if it holds it."""
        if name is None and id(gradient.param) not in self._gradients:
            return False
        gradient.assign(name or gradient.name, self._options, self._number)
        self._rounds.add(gradient, self._number << 32 | self._group_of.get(id(gradient.param), 0))
        return True

    @no_dynamo
    def has_local_gradients(self) -> bool:
        self._hooks.catch_up()
        return any(each.has_local_part for each in self._gradients.values())

    def end_accumulation(self) -> list[Gradient]:
        """Ends the window, and returns the gradients that need reducing."""
        self.is_final_pass = False
        self.refresh_parameters()
        return _native.gradients_end_window(self._gradients.values(), self._number)

    @no_dynamo
    def synchronize(self, phase: Phase) -> None:
        """Blocks until all ranks have reached `phase` and hold the same gradients."""
        self._hooks.catch_up()
        ready, gradients = self.end_accumulation(), self._gradients.values()
        self._rounds.notice_clearing(each for each in ready if each.has_local_part)
        if any(each.has_local_part and each.was_changed() for each in ready):
            if self._hooks.was_compiled:
                raise RuntimeError(
                    "gradients were changed before they were reduced. With compiled autograd, "
                    "call optimizer.synchronize() before you clip or unscale them"
                )
            warnings.warn(
                "gradients were changed before they were reduced, since the accumulation window "
                "was cut short. Call optimizer.synchronize() before you clip or unscale them",
                stacklevel=5,
            )

        own = Flags(phase, self._number)
        while True:
            is_late = bool(self._rounds.late) and not self._rounds.late.isdisjoint(gradients)
            lowest, highest = self._rounds.run(self._hooks.take_due(ready), own, is_late)
            ready = []
            if lowest.phase > Phase.BACKWARD:
                self._rounds.update_late_ranks(gradients, lowest, highest)
            if lowest.phase >= phase:
                break
        if phase == Phase.STEP:
            self.check_gradients()

    def check_gradients(self, is_loss_scaled: bool = False) -> None:
        self._guard.check_gradients(self._rounds.reducer, is_loss_scaled)

    @no_dynamo
    def after_step(self, learning_rates: Iterable[object]) -> None:
        _native.gradients_consume(self._gradients.values(), self._number)
        self._forget_lateness()
        # Only now, because within a step SAM may move each replica its own way.
        self._guard.check_replicas(self._params, self._name_at, learning_rates)

    @no_dynamo
    def before_zero_grad(self) -> None:
        self._hooks.catch_up()
        self.refresh_parameters()
        if self.is_final_pass:  # Backward raised before it could run its round.
            self._rounds.run(self._hooks.take_due(self.end_accumulation()), Flags())
        self._rounds.has_discarded |= _native.gradients_reset(self._gradients.values())
        if torch._C._current_graph_task_id() < 0:
            _native.gradients_detach_hooks(self._gradients.values())
        self._forget_lateness()
        if self._rounds.has_discarded:  # Perhaps because they were not finite.
            self.check_gradients()

    def _name_at(self, position: int) -> str:
        return self._gradients[id(self._params[position])].name

    def _forget_lateness(self) -> None:
        if self._rounds.late:
            self._rounds.late.difference_update(self._gradients.values())

    def _track(self, param: torch.Tensor) -> Gradient:
        name = self._names.get(param, f"parameter.{next(self._positions)}")
        gradient = self._hooks.gradient_of(param)
        # Two models often use the same parameter names. Always rename a known parameter, because
        # ranks may differ in whether an earlier optimizer has been collected.
        self.adopt(gradient, f"{name} (optimizer {self._number})" if self._number > 1 else name)
        return gradient
