"""The checks for drifting replicas and for the source of a NaN, for DistributedDataParallel."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo as no_dynamo
from torch.nn.parallel import DistributedDataParallel

from roundel import _native
from roundel._compat import zip_strict
from roundel._process_sets import global_process_set
from roundel.torch._autograd import collectives
from roundel.torch._gradient import DENSE
from roundel.torch._guard import Guard

_MAX = (_native.Max, 1.0, 1.0)


def guard_ddp(model: DistributedDataParallel, optimizer: torch.optim.Optimizer) -> None:
    """Warns if the replicas of a DDP model drift apart, and names the rank that makes a NaN.

    Call it once on all ranks, before training. The model's process group must have the back end
    `"roundel"`. The checks run in `optimizer.step()`, and are those of `DistributedOptimizer`.
    """
    model = getattr(model, "_orig_mod", model)  # What `torch.compile` has wrapped.
    if not isinstance(model, DistributedDataParallel):
        raise TypeError(f"expected a DistributedDataParallel, not {type(model).__name__}")
    guard = _DdpGuard(model, optimizer)
    optimizer.register_step_pre_hook(guard.before_step)
    optimizer.register_step_post_hook(guard.after_step)


class _DdpGuard(Guard):
    """DDP overwrites a rank's own gradients, so this keeps the sum of each one.

    A sum is finite only if its gradient is. A reducer gets the sums in place of the gradients, and
    finds the ranks whose sums are not finite.
    """

    def __init__(self, model: DistributedDataParallel, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(global_process_set)
        stepped = {each for group in optimizer.param_groups for each in group["params"]}
        named = {
            name: each
            for name, each in model.module.named_parameters()
            if each in stepped and each.requires_grad and name not in model.parameters_to_ignore
        }
        if not named:
            raise ValueError("the optimizer trains none of this model's parameters")
        self._model, self._names, self._params = model, tuple(named), tuple(named.values())
        device = self._params[0].device
        _communicator_of(model.process_group, device)  # Refuses another back end at once.

        self._sums = torch.zeros(len(named), dtype=torch.float64, device=device)
        self._sum_views = self._sums.unbind()
        self._passes = [0] * len(named)
        self._reducer = _native.reducer_create(collectives._framework, "finite check")
        self._indices = tuple(
            _native.reducer_add(self._reducer, name, _MAX, 0, _native.NO_COMPRESSION)
            for name in named
        )
        for position, param in enumerate(self._params):
            param.register_hook(functools.partial(self._add_gradient, position))

    @no_dynamo
    def before_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if self._may_have_joined():
            return
        self._forget_discarded_gradients()
        _native.reducer_reset(self._reducer, self._process_set_id())
        try:
            _native.reducer_ready(self._reducer, self._indices, self._sum_views, DENSE)
            _native.reducer_agree(self._reducer, ())
            _native.reducer_finish(self._reducer)
        finally:
            self._sums.zero_()
            self._passes = [0] * len(self._params)
        # `GradScaler` sets this on a fused optimizer, and skips the step of any other.
        self.check_gradients(self._reducer, is_loss_scaled=hasattr(optimizer, "found_inf"))

    def after_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not self._may_have_joined():
            rates = (group.get("lr") for group in optimizer.param_groups)
            self.check_replicas(self._params, self._names.__getitem__, rates)

    def _process_set_id(self) -> int:
        """Looks it up each time, because an elastic job replaces the group."""
        communicator = _communicator_of(self._model.process_group, self._params[0].device)
        communicator.check_open()
        return int(communicator.id)

    def _may_have_joined(self) -> bool:
        """Under PyTorch's `Join`, a rank without data takes no steps, and so could not answer."""
        return bool(self._model._join_config.enable)

    @no_dynamo
    def _add_gradient(self, position: int, gradient: Tensor | None) -> None:
        # `is_grads_batched` makes such gradients, and no optimizer sees them.
        if gradient is not None and not _is_batched(gradient):
            self._sum_views[position].add_(_sum(gradient).to(self._sums.device))
            self._passes[position] += 1

    def _forget_discarded_gradients(self) -> None:
        """After several backward passes, a NaN may be from a step that the program has skipped."""
        if set(self._passes) == {1}:
            return
        for total, param in zip_strict(self._sum_views, self._params):
            if param.grad is None:
                total.zero_()
            else:
                total.masked_fill_(_sum(param.grad).isfinite().to(total.device), 0)


def _is_batched(gradient: Tensor) -> bool:
    return not torch._C._has_storage(gradient) and not gradient.is_sparse


def _sum(gradient: Tensor) -> Tensor:
    values = gradient.detach()._values() if gradient.is_sparse else gradient.detach()
    total = values.sum(dtype=torch.promote_types(values.dtype, torch.float32))
    return total.abs() if total.is_complex() else total


def _communicator_of(group: Any, device: torch.device) -> Any:
    backend = group._get_backend(device)
    backend = getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps it.
    if not hasattr(backend, "communicator"):
        raise ValueError(
            f'guard_ddp needs the back end "roundel", but the model uses {type(backend).__name__}'
        )
    return backend.communicator
