"""The reduction state of one parameter's gradient."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from roundel import _native
from roundel._compression import Compressor, NoneCompressor, split_compression
from roundel._process_sets import ProcessSet
from roundel._waiting import synchronize
from roundel.torch import _sparse
from roundel.torch._autograd import collectives

DENSE: _native.Form = (0, False)


@dataclass(frozen=True)
class ReductionOptions:
    op: int
    predivide: float
    compression: type[Compressor]
    sparse_as_dense: bool
    process_set: ProcessSet
    # Whether a parameter's gradient becomes sparse again after `sparse_as_dense` has sent it.
    needs_sparse: Callable[[torch.Tensor], bool]


class Gradient(_native.GradientState):
    """One parameter's gradient, shared by all optimizers of a process set that hold it.

    If backward accumulates into a reduced result, only the increment is reduced, so that no
    contribution counts twice.
    """

    def __init__(self, param: torch.Tensor) -> None:
        self.param, self.bytes = param, param.numel() * param.element_size()
        self.unregister: Callable[[], object] = lambda: None
        # These two are set only during a round.
        self.handle: int | None = None  # Of a sparse gradient.
        self.share: torch.Tensor | None = None  # After `create_graph=True`. See `_share_of`.

    def assign(self, name: str, options: ReductionOptions, owner: int) -> None:
        self.name, self.options, self.owner = name, options, owner
        if self.consumed_by:  # What an earlier step has left is no result for this owner either.
            _native.gradients_consume([self], owner)
        self.is_averaged = options.op == _native.Average
        self.is_compressed = options.compression is not NoneCompressor
        self.is_cast_on_cpu = split_compression(options.compression)[1] is NoneCompressor

    def register(self, method: str, hook: object) -> None:
        """Hooks the parameter for as long as this object lives, even if it is frozen for now."""
        was_trained = self.param.requires_grad
        self.param.requires_grad_(True)
        weakref.finalize(self, getattr(self.param, method)(hook).remove)
        self.param.requires_grad_(was_trained)

    def before_accumulate(self) -> None:
        if not self.has_local_part:
            grad = self.param.grad
            self.base = None
            if grad is not None and self._is_additive():
                with torch.enable_grad():  # Keeps its graph, if it has one.
                    self.base = grad.clone()
        elif self.param.grad is None or self.was_changed():
            self.base = None

    def was_changed(self) -> bool:
        """Whether the program surely wrote to `grad`. Views of one buffer share their version."""
        return not self.is_shared and self.was_modified()

    def replace_by_copy(self) -> torch.Tensor:
        """Gives `grad` its own memory and version counter."""
        grad: Any = self.param.grad
        if grad.is_cuda:  # Another stream may have allocated the old memory.
            grad.record_stream(torch.cuda.current_stream(grad.device))
        with torch.enable_grad():  # Keeps its graph, if it has one.
            copy: torch.Tensor = grad.clone()
        self.param.grad = copy
        return copy

    def was_cleared(self) -> bool:
        """Whether the program has dropped or zeroed `grad`. It may wait for the GPU."""
        if (grad := self.param.grad) is None:
            return True
        if not self.was_modified() or (grad.is_cuda and torch.cuda.is_current_stream_capturing()):
            return False
        return not (grad._values() if grad.is_sparse else grad).any()

    def offer(self, reducer: _native.Reducer, in_place: bool = True) -> None:
        """Sends a dense gradient. A sparse one waits, because another rank may have it dense."""
        grad = self.sent = self.param.grad
        is_increment = self.has_local_part and self.base is not None
        if grad is not None and grad.is_sparse and self._stays_sparse():
            form = grad.sparse_dim(), is_increment
            _native.reducer_ready(reducer, (self.index,), (grad._values(),), form)
        else:
            self.send(reducer, (0, is_increment), in_place)

    def send(self, reducer: _native.Reducer, form: _native.Form, in_place: bool = True) -> None:
        """Starts the reduction. A missing gradient is sent as zeros."""
        sparse_dimensions, is_increment = form
        options, grad, base, context = self.options, self.param.grad, None, None
        if grad is not None and grad.requires_grad:
            # The reduction is in place, and the graph may still need the local values.
            self.share, grad = self._share_of(grad), grad.detach().clone()
        elif grad is not None and not in_place:
            grad = grad.clone()
        self.base = None if self.base is None else self.base.detach()
        if is_increment and grad is not None:
            if self.has_local_part:
                grad, base = (grad, None) if self.base is None else (grad - self.base, self.base)
            else:
                grad, base = None, grad
        if grad is None:
            grad = torch.zeros_like(self.param)
        self.has_local_part, self.base = False, None

        if sparse_dimensions:
            self.sent = grad = (
                grad.coalesce() if grad.is_sparse else grad.to_sparse(sparse_dimensions)
            )
            self.handle, context = self._send_sparse(grad)
        else:
            grad = grad.to_dense() if grad.is_sparse else grad
            self.sent, context = options.compression.compress(grad)
            _native.reducer_ready(reducer, (self.index,), (self.sent,), form)
        self.pending = grad, context, base

    def receive(self) -> None:
        """Stores the result once the round has finished. Autograd must be off."""
        reduced, options = self.sent, self.options
        grad, context, base = self.pending or (reduced, None, None)
        if self.handle is not None:
            grad = self._receive_sparse(synchronize(self.handle, _sparse.WAIT_ON_HOST), context)
        elif reduced is not grad:
            grad.copy_(options.compression.decompress(reduced, context))
        if base is not None:
            grad = base + grad if grad.is_sparse else grad.add_(base)
        if self.share is not None:
            self.param.grad = grad  # Leaves the local values to the graph.
        self.sent = self.pending = self.handle = None
        self.set_result(grad)

    def set_result(self, result: torch.Tensor | None) -> None:
        """Writes in place where possible, because the program may hold a reference to `grad`."""
        own = self.param.grad
        if own is result:
            pass
        elif own is None or result is None or own.is_sparse or result.is_sparse:
            own = self.param.grad = result
        else:
            own.copy_(result)
        self.note_result(own)

    def _stays_sparse(self) -> bool:
        return not self.options.sparse_as_dense or self.options.needs_sparse(self.param)

    def _send_sparse(self, grad: torch.Tensor) -> tuple[int, Any]:
        """Returns the handle, and the compression's context."""
        op, predivide, members = self.options.op, self.options.predivide, self.options.process_set
        if not self.options.sparse_as_dense:
            return _sparse.gather_entries_async(grad, self.name, op, members), None
        dense, context = self.options.compression.compress(_sparse.to_marked_dense(grad))
        reduction = op, 1 / predivide, predivide, members
        return collectives.allreduce_async_(dense, None, self.name, *reduction), context

    def _receive_sparse(self, received: Any, context: Any) -> torch.Tensor:
        options = self.options
        if not options.sparse_as_dense:
            return _sparse.from_entries(received, self.sent, options.op, options.process_set)
        dense = options.compression.decompress(received, context)
        return _sparse.from_marked_dense(dense, self.sent.sparse_dim())

    def _share_of(self, grad: torch.Tensor) -> torch.Tensor:
        """Returns the term, with its graph, whose average over the ranks is the result."""
        with torch.enable_grad():
            share = grad.to_dense()
            if self.options.op != _native.Sum or (not self.has_local_part and self.holds_result()):
                return share
            size = len(self.options.process_set.ranks)
            return share * size if self.base is None else share * size - self.base * (size - 1)

    def _is_additive(self) -> bool:
        """Whether to reduce only the increment. After a step, `grad` may hold local values."""
        op = self.options.op
        is_linear = op == _native.Sum or (op == _native.Average and not self.consumed_by)
        return is_linear and self.holds_result()
