"""Hooks into backward, so that gradients are reduced while it runs and ready when it returns."""

import itertools
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch._compile import _disable_dynamo as no_dynamo
from torch.utils.hooks import RemovableHandle, unserializable_hook

from roundel import _job
from roundel._process_sets import ProcessSet
from roundel.torch._gradient import Gradient, ReductionOptions
from roundel.torch._negotiator import Negotiator, Phase
from roundel.torch._replicas import warn_if_different


class _SharedState:
    """The state that all optimizers of one process set share."""

    def __init__(self, process_set: ProcessSet) -> None:
        self.negotiator = Negotiator(process_set)
        self.reducers = weakref.WeakValueDictionary[int, Reducer]()  # By optimizer number.
        self.gradient_of = weakref.WeakValueDictionary[int, Gradient]()  # By parameter id.
        self.optimizer_count = 0
        self.current_pass = 0
        self._hooked_tasks: set[int] = set()

    def hook_end_of_backward(self) -> None:
        task = torch._C._current_graph_task_id()
        if task not in self._hooked_tasks:
            self._hooked_tasks.add(task)
            engine: Any = torch.autograd.Variable._execution_engine
            engine.queue_callback(self._on_backward_end)

    @no_dynamo
    def _on_backward_end(self) -> None:
        outer = torch._C._current_autograd_node()
        if outer is not None:
            # Reentrant checkpointing nests this backward in a node of the outer one. Wait for that.
            def after_node(*_: object) -> None:
                hook.remove()
                self.hook_end_of_backward()

            hook = outer.register_hook(after_node)
            return
        self._hooked_tasks.clear()
        self.current_pass += 1
        if final := [reducer for reducer in self.reducers.values() if reducer.is_final_pass]:
            self.negotiator.run_round([g for reducer in final for g in reducer.end_accumulation()])


_shared_states: dict[tuple[int, ...], _SharedState] = {}


def _weak_hook(method: Callable[[int], None], key: int) -> Callable[[Any], None]:
    reference = weakref.WeakMethod(method)

    def hook(_: Any) -> None:
        if bound := reference():
            bound(key)

    return unserializable_hook(hook)  # type: ignore[no-any-return]


def _remove_hooks(hooks: dict[int, list[RemovableHandle]], keys: Iterable[int]) -> None:
    for key in list(keys):
        for hook in hooks.pop(key):
            hook.remove()


class Reducer:
    """Reduces one optimizer's gradients. Its hooks are weak, and are removed when it is freed."""

    def __init__(
        self,
        options: ReductionOptions,
        list_parameters: Callable[[], Sequence[torch.Tensor]],
        names: Mapping[torch.Tensor, str],
        groups: Sequence[Sequence[torch.Tensor]],
    ) -> None:
        self.passes_per_step = 1
        self.is_paused = False
        self._final_pass_epoch: int | None = None

        ranks = tuple(options.process_set.ranks)
        self._shared = _shared_states.get(ranks) or _SharedState(options.process_set)
        _shared_states[ranks] = self._shared
        self._negotiator = self._shared.negotiator
        self._shared.optimizer_count += 1
        self._number = self._shared.optimizer_count
        self._shared.reducers[self._number] = self

        self._options = options
        self._list_parameters = list_parameters
        self._names = names
        # Both dicts are keyed by the `id` of the parameter.
        self._gradients: dict[int, Gradient] = {}
        self._hooks: dict[int, list[RemovableHandle]] = {}
        weakref.finalize(self, _remove_hooks, self._hooks, self._hooks)
        self._positions = itertools.count()
        self._epoch = _job.epoch
        # Steps left at which to compare the replicas, or None once they were found to differ.
        self._checks_left: int | None = 1
        self.refresh_parameters()

        known = self._shared.gradient_of
        lists = [[known[id(param)] for param in group] for group in groups]
        self._group_of = {gradient: group for group in lists for gradient in group}

    @property
    def is_final_pass(self) -> bool:
        """Whether the running backward pass is the last of an accumulation window."""
        return self._final_pass_epoch == _job.epoch

    def refresh_parameters(self) -> None:
        """Hooks new parameters, frozen ones included, because unfreezing triggers no callback."""
        # The first optimizer's set may have been removed, and added again for this optimizer.
        if self._options.process_set.process_set_id is not None:
            self._negotiator.process_set = self._options.process_set
        params = {id(param): param for param in self._list_parameters()}
        if params.keys() == self._gradients.keys():
            return
        _remove_hooks(self._hooks, self._hooks.keys() - params.keys())
        known = self._gradients
        self._gradients = {key: known.get(key) or self._track(key, params[key]) for key in params}

    def has_local_gradients(self) -> bool:
        return any(each.has_local_part for each in self._gradients.values())

    def end_accumulation(self) -> Iterable[Gradient]:
        """Ends the window, and returns the gradients that need reducing."""
        self._final_pass_epoch = None
        self.refresh_parameters()
        for gradient in self._gradients.values():
            gradient.passes = 0
        return [each for each in self._gradients.values() if each.needs_reducing(self._number)]

    @no_dynamo
    def synchronize(self, phase: Phase) -> None:
        """Blocks until all ranks have reached `phase` and hold the same gradients."""
        self._negotiator.drop_stale_step()
        if any(each.has_local_part and each.was_modified() for each in self._gradients.values()):
            warnings.warn(
                "gradients were changed before they were reduced, since the accumulation window "
                "was cut short. Call optimizer.synchronize() before you clip or unscale them",
                stacklevel=4,
            )
        if self._epoch != _job.epoch and self._checks_left is not None:
            # A joined rank missed steps, so its model, scaler or scheduler may have diverged.
            self._epoch, self._checks_left = _job.epoch, 2
        ready, gradients = self.end_accumulation(), list(self._gradients.values())
        while True:
            statuses = self._negotiator.run_round(
                ready,
                phase,
                self._number,
                is_late=any(each.is_late for each in gradients),
                needs_replica_check=bool(self._checks_left),
            )
            ready, lowest = (), min(status.phase for status in statuses)
            if lowest > Phase.BACKWARD and any(status.is_late for status in statuses):
                self._negotiator.update_late_ranks(gradients, statuses)
            if lowest >= phase:
                break
        if phase == Phase.STEP and any(status.needs_replica_check for status in statuses):
            params = {each.name: each.param for each in gradients}
            are_same = warn_if_different(params, self._options.process_set)
            self._checks_left = max((self._checks_left or 0) - 1, 0) if are_same else None

    @no_dynamo
    def after_step(self) -> None:
        for gradient in self._gradients.values():
            gradient.mark_consumed(self._number)

    @no_dynamo
    def before_zero_grad(self) -> None:
        self._negotiator.drop_stale_step()
        self.refresh_parameters()
        if self.is_final_pass:  # Backward raised before it could run its round.
            self._negotiator.run_round(self.end_accumulation())
        for gradient in self._gradients.values():
            self._negotiator.has_discarded |= gradient.is_unconsumed()
            gradient.reset()

    def _track(self, key: int, param: torch.Tensor) -> Gradient:
        name = self._names.get(param, f"parameter.{next(self._positions)}")
        gradient = self._shared.gradient_of.get(key)
        # Two models often use the same parameter names.
        label = f"{name} (optimizer {self._number})" if self._number > 1 else name
        if gradient is None:
            gradient = self._shared.gradient_of[key] = Gradient(param)
        # Always reassign: ranks may differ in whether an earlier optimizer has been collected.
        gradient.assign(label, self._options, self._number)
        self._negotiator.gradients[label] = gradient

        if param.is_floating_point() or param.is_complex():
            was_trained = param.requires_grad
            param.requires_grad_(True)
            self._hooks[key] = [
                param.register_hook(_weak_hook(self._before_accumulate, key)),
                param.register_post_accumulate_grad_hook(_weak_hook(self._after_accumulate, key)),
            ]
            param.requires_grad_(was_trained)
        return gradient

    def _before_accumulate(self, key: int) -> None:
        gradient = self._gradients[key]
        if not gradient.is_empty():
            self._before_accumulate_slow(gradient)

    @no_dynamo
    def _before_accumulate_slow(self, gradient: Gradient) -> None:
        self._negotiator.drop_stale_step()
        if gradient.handle is not None:
            # Reentrant checkpointing accumulates into a tied weight more than once per pass.
            self._negotiator.run_round()
        gradient.before_accumulate()

    @no_dynamo
    def _after_accumulate(self, key: int) -> None:
        self._negotiator.drop_stale_step()
        gradient, shared = self._gradients[key], self._shared
        grad = gradient.param.grad
        if grad is None or gradient.handle is not None:
            return
        shared.hook_end_of_backward()
        gradient.after_accumulate(grad)
        if gradient.last_pass != shared.current_pass:
            gradient.last_pass = shared.current_pass
            gradient.passes += 1
        # If several optimizers hold a parameter, the newest one decides when to reduce it.
        if gradient.owner not in shared.reducers:
            gradient.assign(gradient.name, self._options, self._number)
        if gradient.owner != self._number or self.is_paused:
            return
        if gradient.passes >= self.passes_per_step:
            self._final_pass_epoch = _job.epoch
            group = self._group_of.get(gradient, (gradient,))
            if all(each.last_pass == shared.current_pass for each in group):
                self._negotiator.enqueue(group)
