"""Batch normalisation with the statistics of all ranks' batches."""

from __future__ import annotations

import math

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from roundel._native import Sum
from roundel._process_sets import ProcessSet, check_non_member, global_process_set
from roundel.torch._autograd import collectives

__all__ = ["SyncBatchNorm"]


class SyncBatchNorm(_BatchNorm):
    """`BatchNorm1d`, `2d` or `3d` that treats the members' batches as one batch.

    The batches may differ in size, or be empty. The layer does not communicate in evaluation mode.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_set: ProcessSet = global_process_set,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)
        self.process_set = process_set

    def _check_input_dim(self, batch: torch.Tensor) -> None:
        if batch.dim() < 2 or batch.shape[1] != self.num_features:
            raise ValueError(
                f"expected input of shape [N, {self.num_features}, ...], not {list(batch.shape)}"
            )

    def forward(self, input: torch.Tensor) -> torch.Tensor:  # noqa: A002 - PyTorch's name.
        if not self.training:
            return super().forward(input)
        if not self.process_set.included():
            check_non_member(self.process_set, "this SyncBatchNorm")
            return super().forward(input)
        if self.process_set.size() == 1:
            return super().forward(input)
        self._check_input_dim(input)
        batch = input.to(torch.promote_types(input.dtype, torch.float32))
        dims = [0, *range(2, batch.dim())]

        # The reductions are differentiable to any order. The variance has a second reduction,
        # because computing it from a sum of raw squares would lose precision by cancellation.
        own_count = batch.new_full([1], batch.numel() // self.num_features, dtype=torch.float64)
        # A timeout makes the host wait for the GPU, so a failure raises before the sum is read.
        totals = self._global_sum(torch.cat([batch.sum(dims).double(), own_count]), math.inf)
        count = int(totals[-1])
        if count <= 1:
            raise ValueError(f"expected more than 1 value per channel in training, not {count}")
        mean = totals[:-1] / count
        centred = batch - _by_channel(mean, batch)
        squares = self._global_sum(centred.square().sum(dims).double())
        self._update_running_stats(mean, squares / (count - 1))

        scale = (squares / count + self.eps).rsqrt()
        if not self.affine:
            return (centred * _by_channel(scale, batch)).to(input.dtype)
        output = centred * _by_channel(scale * self.weight, batch) + _by_channel(self.bias, batch)
        return output.to(input.dtype)

    def _global_sum(self, values: torch.Tensor, timeout: float | None = None) -> torch.Tensor:
        total: torch.Tensor = collectives.allreduce(
            values, op=Sum, process_set=self.process_set, timeout=timeout
        )
        return total

    @torch.no_grad()
    def _update_running_stats(self, mean: torch.Tensor, unbiased_variance: torch.Tensor) -> None:
        tracked = self.num_batches_tracked
        if tracked is None or self.running_mean is None or self.running_var is None:
            return
        if self.track_running_stats:
            tracked += 1
            weight = 1 / int(tracked) if self.momentum is None else self.momentum
            self.running_mean.lerp_(mean.to(self.running_mean), weight)
            self.running_var.lerp_(unbiased_variance.to(self.running_var), weight)


def _by_channel(values: torch.Tensor, batch: torch.Tensor) -> torch.Tensor:
    return values.to(batch.dtype).view(-1, *[1] * (batch.dim() - 2))
