"""The public collectives, which turn into ops when `torch.compile` traces them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from roundel._arguments import Call
from roundel.torch._adapter import TorchAdapter
from roundel.torch._autograd import _TorchCollectives

# Older versions cannot keep an op out of Inductor's CUDA graphs, so there it breaks the graph.
_HAS_OPS = torch.__version__ >= "2.8"


class _TraceableCollectives(_TorchCollectives):
    def _run(self, call: Call, tensors: Sequence[Any], timeout: float | None) -> tuple[Any, ...]:
        if not (_HAS_OPS and torch.compiler.is_dynamo_compiling()):
            return super()._run(call, tensors, timeout)
        from roundel.torch import _ops  # Late, because registering the ops is slow.

        return _ops.trace(call, tensors, timeout)


collectives = _TraceableCollectives(TorchAdapter())
