"""Hooks into backward, so that gradients are reduced while it runs and ready when it returns."""

from __future__ import annotations

import ctypes
import sys
import weakref
from collections.abc import Iterable
from typing import Any, Protocol

import torch
from torch._C import _current_graph_task_id
from torch._compile import _disable_dynamo as no_dynamo

from roundel import _job, _native
from roundel._process_sets import ProcessSet
from roundel.torch._gradient import Gradient
from roundel.torch._rounds import Flags, Rounds
from roundel.torch._views import move_into_buckets


def _read_use_count(storage: int) -> int:
    """For old CPU builds of PyTorch, which cannot be asked. The count follows the vtable."""
    return ctypes.c_uint32.from_address(storage + ctypes.sizeof(ctypes.c_void_p)).value


class Owner(Protocol):
    """An optimizer, which decides when its gradients are reduced."""

    passes_per_step: int
    is_paused: bool
    is_final_pass: bool

    def adopt(self, gradient: Gradient) -> bool: ...
    def end_accumulation(self) -> list[Gradient]: ...


class Hooks(_native.HookState):
    """Follows the backward passes of all optimizers of one process set."""

    def __init__(self, process_set: ProcessSet) -> None:
        self.rounds = Rounds(process_set)
        self.owners = weakref.WeakValueDictionary[int, Owner]()  # By optimizer number.
        self.owner_count = 0
        self._gradient_of = weakref.WeakValueDictionary[int, Gradient]()  # By parameter id.
        self._epoch = _job.epoch
        self._current_task, self._hooked_tasks = _current_graph_task_id, set()
        self._use_count = getattr(torch._C, "_storage_Use_Count", _read_use_count)
        self.was_compiled = False  # The last backward pass ran under compiled autograd.
        self._arrived, self._streams, self._current_pass = [], set(), 1
        self._owners_with_buckets = weakref.WeakSet[Owner]()
        self._queued: list[Gradient] = []  # Due in this round, but not yet offered.

    def gradient_of(self, param: torch.Tensor) -> Gradient:
        """Hooks the parameter for as long as the result lives."""
        if (known := self._gradient_of.get(id(param))) is not None:
            return known
        gradient = self._gradient_of[id(param)] = Gradient(param)
        if param.is_floating_point() or param.is_complex():
            _native.hooks_make(self, gradient)
            gradient.register("register_hook", gradient.hook_before)
            gradient.register("register_post_accumulate_grad_hook", gradient.hook_after)
            if type(param) is torch.nn.Parameter:
                gradient.tensor_hooks = param._backward_hooks
        return gradient

    def catch_up(self) -> None:
        """Counts the gradients that have arrived, unless an abort or join has ended their step."""
        if self._epoch != _job.epoch:
            self._epoch, self._arrived, self._queued = _job.epoch, [], []
            self.rounds.abandon()
            self.rounds.has_discarded = False
            self.rounds.late.clear()
            _native.gradients_reset(self._gradient_of.values())
            for each in self.owners.values():
                each.is_final_pass = False
        if self._arrived:
            for number in _native.hooks_count_arrived(self, self._queued):
                if owner := self.owners.get(number):
                    owner.is_final_pass = True

    def take_due(self, more: Iterable[Gradient] = ()) -> list[Gradient]:
        """Returns the queued gradients and `more`, for use on the current stream."""
        self._wait_for_streams()
        queued, self._queued = self._queued, []
        return [*queued, *more]

    def _wait_for_streams(self) -> None:
        while self._streams:
            number, gpu, kind = self._streams.pop()
            stream = torch.cuda.Stream(stream_id=number, device_index=gpu, device_type=kind)
            if stream != (current := torch.cuda.current_stream(gpu)):
                current.wait_stream(stream)

    # `native/hooks.cc` calls the next six methods.

    def _window_of(self, gradient: Gradient) -> tuple[int, bool] | None:
        """Returns None if the gradient's optimizer was dropped after a failed backward pass."""
        # If several optimizers hold a parameter, the newest one decides when to reduce it.
        owner = self.owners.get(gradient.owner)
        owner = owner or next((o for o in self.owners.values() if o.adopt(gradient)), None)
        return (owner.passes_per_step, owner.is_paused) if owner else None

    def _replace_by_copy(self, gradient: Gradient) -> torch.Tensor:
        self._wait_for_streams()
        return gradient.replace_by_copy()

    @no_dynamo
    def _leave_for_step(self) -> None:
        self.catch_up()
        self._queued.clear()
        for each in self.owners.values():
            each.is_final_pass = False

    @no_dynamo
    def _before_accumulating_again(self, gradient: Gradient) -> None:
        self.catch_up()
        self.rounds.end_if_dropped()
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
            _native.reducer_keep_memory(self.rounds.reducer)  # The program runs before they end.

    @no_dynamo
    def _hook_end_of_backward(self) -> bool:
        """Returns False under compiled autograd, which runs no callback at the end."""
        self.catch_up()
        self.rounds.end_if_dropped()
        compiler = sys.modules.get("torch._dynamo.compiled_autograd")
        self.was_compiled = getattr(compiler, "in_compiled_autograd_region", False)
        if self.was_compiled:
            return False
        if (task := _current_graph_task_id()) not in self._hooked_tasks:
            self._hooked_tasks.add(task)
            if torch.cuda.is_initialized():
                self._current_stream = torch._C._cuda_getCurrentStream
            engine: Any = torch.autograd.Variable._execution_engine
            engine.queue_callback(self._on_backward_end)
        return True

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
        ended, self._current_pass = self._current_pass, self._current_pass + 1
        if final := [owner for owner in self.owners.values() if owner.is_final_pass]:
            ready = [gradient for owner in final for gradient in owner.end_accumulation()]
            self.rounds.run(self.take_due(ready), Flags())
            if not all(owner in self._owners_with_buckets for owner in final):
                self._owners_with_buckets.update(final)
                new = [each for each in self._gradient_of.values() if each.created_in_pass == ended]
                move_into_buckets(self.rounds.reducer, new)
