"""Hooks into backward, so that gradients are reduced while it runs and ready when it returns."""

import weakref
from collections.abc import Iterable
from typing import Any, Protocol

import torch
from torch._C import _current_graph_task_id
from torch._compile import _disable_dynamo as no_dynamo
from torch.utils.hooks import unserializable_hook

from roundel import _job
from roundel._process_sets import ProcessSet
from roundel.torch._gradient import Gradient
from roundel.torch._rounds import Flags, Rounds

# A hook only notes its gradient, and the rest is done for this many bytes at once.
_BATCH_BYTES = 2 << 20


class Owner(Protocol):
    """An optimizer, which decides when its gradients are reduced."""

    passes_per_step: int
    is_paused: bool
    is_final_pass: bool

    def adopt(self, gradient: Gradient) -> bool: ...
    def end_accumulation(self) -> list[Gradient]: ...


class Hooks:
    """Follows the backward passes of all optimizers of one process set."""

    def __init__(self, process_set: ProcessSet) -> None:
        self.rounds = Rounds(process_set)
        self.owners = weakref.WeakValueDictionary[int, Owner]()  # By optimizer number.
        self.owner_count = 0
        self._gradient_of = weakref.WeakValueDictionary[int, Gradient]()  # By parameter id.
        self._epoch = _job.epoch
        self._current_pass = 0
        self._hooked_tasks: set[int] = set()
        self._arrived: list[weakref.ref[Gradient]] = []  # Weak, in case backward fails.
        self._arrived_bytes = 0
        self._streams: set[tuple[int, int, int]] = set()  # Of the CUDA gradients that have arrived.
        self._queued: list[Gradient] = []  # Due in this round, but not yet offered.

    def gradient_of(self, param: torch.Tensor) -> Gradient:
        """Hooks the parameter for as long as the result lives, even if it is frozen for now."""
        if (known := self._gradient_of.get(id(param))) is not None:
            return known
        gradient = self._gradient_of[id(param)] = Gradient(param)
        if param.is_floating_point() or param.is_complex():
            was_trained = param.requires_grad
            param.requires_grad_(True)
            before, after = map(
                _skipped_by_dynamo,
                self._make_hooks(weakref.ref(gradient), param.numel() * param.element_size()),
            )
            for hook in (
                param.register_hook(before),
                param.register_post_accumulate_grad_hook(after),
            ):
                weakref.finalize(gradient, hook.remove)
            param.requires_grad_(was_trained)
        return gradient

    def catch_up(self) -> None:
        """Counts the gradients that have arrived, unless an abort or join has ended their step."""
        if self._epoch != _job.epoch:
            self._epoch, self._arrived, self._queued = _job.epoch, [], []
            self.rounds.abandon()
            self.rounds.has_discarded = False
            self.rounds.late.clear()
            for stale in self._gradient_of.values():
                stale.reset()
            for each in self.owners.values():
                each.is_final_pass = False

        arrived, self._arrived = self._arrived, []
        owners, current_pass = dict(self.owners), self._current_pass
        for reference in arrived:
            gradient = reference()
            if not gradient or (grad := gradient.param.grad) is None or gradient.sent is not None:
                continue
            # If several optimizers hold a parameter, the newest one decides when to reduce it.
            owner = owners.get(gradient.owner)
            if not (
                owner := owner or next((o for o in owners.values() if o.adopt(gradient)), None)
            ):
                continue  # Its optimizer was dropped after a backward pass that failed.
            gradient.has_local_part, gradient.version = True, (id(grad), grad._version)
            if gradient.last_pass != current_pass:
                gradient.last_pass = current_pass
                gradient.passes += 1
            if gradient.passes >= owner.passes_per_step and not owner.is_paused:
                owner.is_final_pass = True
                self._queued.append(gradient)

    def take_due(self, more: Iterable[Gradient] = ()) -> list[Gradient]:
        """Returns the queued gradients and `more`, for use on the current stream."""
        while self._streams:
            number, gpu, kind = self._streams.pop()
            stream = torch.cuda.Stream(stream_id=number, device_index=gpu, device_type=kind)
            if stream != (current := torch.cuda.current_stream(gpu)):
                current.wait_stream(stream)
        queued, self._queued = self._queued, []
        return [*queued, *more]

    def _make_hooks(self, reference: Any, size: int) -> tuple[Any, Any]:
        """These run for every parameter in every backward pass, so they do very little."""

        def before_accumulate(_: torch.Tensor) -> None:
            each = reference()
            if not (each.result or each.has_local_part or each.sent is not None):
                return  # As after zero_grad().
            if each.has_local_part:
                is_usual = each.param.grad is not None and not each.was_modified()
            else:
                is_usual = not each.result or (each.param.grad is None and each.consumed_by)
            if not is_usual or each.sent is not None or each.base is not None:
                self._before_accumulating_again(each)

        def after_accumulate(param: torch.Tensor) -> None:
            if _current_graph_task_id() not in self._hooked_tasks:
                self._hook_end_of_backward()
            if param.is_cuda:
                self._streams.add(torch._C._cuda_getCurrentStream(param.get_device()))
            self._arrived.append(reference)
            self._arrived_bytes += size
            if self._arrived_bytes >= _BATCH_BYTES:
                self._offer_arrived()

        return before_accumulate, after_accumulate

    @no_dynamo
    def _before_accumulating_again(self, gradient: Gradient) -> None:
        self.catch_up()
        if gradient.sent is not None:
            # Reentrant checkpointing accumulates into a tied weight more than once per pass.
            self.rounds.run(self.take_due(), Flags())
        self.rounds.notice_clearing([gradient])
        gradient.before_accumulate()

    @no_dynamo
    def _offer_arrived(self) -> None:
        self._arrived_bytes = 0
        self.catch_up()
        if self._queued:
            self.rounds.offer(self.take_due())

    @no_dynamo
    def _hook_end_of_backward(self) -> None:
        self.catch_up()
        if (task := _current_graph_task_id()) not in self._hooked_tasks:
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
                self._hook_end_of_backward()

            hook = outer.register_hook(after_node)
            return
        self.catch_up()
        self._hooked_tasks.clear()
        self._arrived_bytes = 0
        self._current_pass += 1
        if final := [owner for owner in self.owners.values() if owner.is_final_pass]:
            ready = [gradient for owner in final for gradient in owner.end_accumulation()]
            self.rounds.run(self.take_due(ready), Flags())


def _skipped_by_dynamo(hook: Any) -> Any:
    """Unlike `no_dynamo`, this costs nothing per call."""
    from torch._dynamo.eval_frame import skip_code  # Slow to import, but any optimizer does that.

    skip_code(hook.__code__)
    return unserializable_hook(hook)
