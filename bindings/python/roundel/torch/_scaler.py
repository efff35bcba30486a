"""Tells a `DistributedOptimizer` when a `GradScaler` is about to take or skip its step."""

import functools
from typing import Any

import torch

from roundel.torch._nesting import optimizers_in
from roundel.torch._plain import wrapper_of


@functools.cache
def watch_scalers() -> None:
    """Patches `GradScaler.step`, which has no hook, and may be given a wrapper of the optimizer."""
    # Before PyTorch 2.3, the class is only in `torch.cuda.amp`.
    scaler_class: Any = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
    plain_step = scaler_class.step

    @functools.wraps(plain_step)
    def step(self: Any, optimizer: Any, *arguments: Any, **keywords: Any) -> Any:
        for each in optimizers_in(optimizer) if self.is_enabled() else ():
            if hasattr(distributed := wrapper_of(each) or each, "_before_scaler"):
                distributed._before_scaler()
        return plain_step(self, optimizer, *arguments, **keywords)

    scaler_class.step = step
