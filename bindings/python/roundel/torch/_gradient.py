"""The reduction state of one parameter's gradient."""

import hashlib
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from roundel import _native
from roundel._compression import Compressor
from roundel._process_sets import ProcessSet
from roundel.torch._autograd import collectives
from roundel.torch._sparse import from_entries, gather_entries_async


@dataclass(frozen=True)
class ReductionOptions:
    op: int
    predivide: float
    compression: type[Compressor]
    sparse_as_dense: bool
    process_set: ProcessSet


class Layout(NamedTuple):
    """How a gradient is sent. If ranks disagree, they use the minimum of each field."""

    sparse_dimensions: int  # 0 for a dense gradient.
    is_increment: bool  # Send only what backward added to an already reduced gradient.


class _Pending(NamedTuple):
    sent: torch.Tensor
    context: Any
    base: torch.Tensor | None


class Gradient:
    """One parameter's gradient, shared by all optimizers of a process set that hold it.

    If backward accumulates into a reduced result, only the increment is reduced, so that no
    contribution counts twice.
    """

    name: str
    name_hash: int
    options: ReductionOptions
    owner: int  # The number of the optimizer that decides when to reduce.

    def __init__(self, param: torch.Tensor) -> None:
        self.param = param
        self.passes = 0  # Backward passes in the current accumulation window.
        self.last_pass = -1
        self.has_local_part = False  # Backward has added values that are not yet sent.
        self.is_late = False  # Reduced too late for this rank to clip or unscale it.
        self.handle: int | None = None
        self._pending: _Pending | None = None
        self._version = 0
        self._result: weakref.ref[torch.Tensor] | None = None
        self._consumed_by: set[int] = set()  # The optimizers that have stepped on `_result`.
        self._base: torch.Tensor | None = None  # `_result` before backward added to it.
        self._stream: torch.cuda.Stream | None = None  # Where backward last accumulated.

    def assign(self, name: str, options: ReductionOptions, owner: int) -> None:
        self.name, self.options, self.owner = name, options, owner
        digest = hashlib.blake2b(name.encode(errors="replace"), digest_size=7).digest()
        self.name_hash = int.from_bytes(digest)

    def before_accumulate(self) -> None:
        if not self.has_local_part:
            grad = self.param.grad
            self._base = grad.detach().clone() if grad is not None and self._is_additive() else None
        elif self.param.grad is None or self.was_modified():
            self._base = None

    def after_accumulate(self, grad: torch.Tensor) -> None:
        self.has_local_part, self._version = True, grad._version
        if grad.is_cuda:
            self._stream = torch.cuda.current_stream(grad.device)

    def is_empty(self) -> bool:
        """Whether backward can accumulate without `before_accumulate`, which is the usual case."""
        return self.param.grad is None and self._base is None and self.handle is None

    def was_modified(self) -> bool:
        """Whether the tensor's version counter has changed since backward wrote to it."""
        return self.param.grad is not None and self.param.grad._version != self._version

    def is_unconsumed(self) -> bool:
        """Whether there is a reduced result on which no optimizer has stepped."""
        return self._result is not None and not self._consumed_by

    def needs_reducing(self, optimizer: int) -> bool:
        """True for unsent values from backward, and for a gradient the program may have set."""
        return self.has_local_part or optimizer in self._consumed_by or not self._holds_result()

    def layout(self) -> Layout:
        grad = self.param.grad
        is_sparse = grad is not None and grad.is_sparse and not self.options.sparse_as_dense
        dimensions = grad.sparse_dim() if grad is not None and is_sparse else 0
        return Layout(dimensions, self.has_local_part and self._base is not None)

    def send(self, layout: Layout) -> None:
        """Starts the reduction. A missing gradient is sent as zeros."""
        self._wait_for_backward_stream()
        options, grad, base = self.options, self.param.grad, None
        if layout.is_increment and grad is not None:
            if self.has_local_part:
                grad, base = (grad, None) if self._base is None else (grad - self._base, self._base)
            else:
                grad, base = None, grad
        if grad is None:
            grad = torch.zeros_like(self.param)
        self.has_local_part, self._base = False, None

        if layout.sparse_dimensions:
            grad = grad.coalesce() if grad.is_sparse else grad.to_sparse(layout.sparse_dimensions)
            self.handle = gather_entries_async(grad, self.name, options.op, options.process_set)
            self._pending = _Pending(grad, None, base)
            return
        grad = grad.to_dense() if grad.is_sparse else grad
        compressed, context = options.compression.compress(grad)
        factors = 1 / options.predivide, options.predivide
        self.handle = collectives.allreduce_async_(
            compressed, None, self.name, options.op, *factors, options.process_set
        )
        self._pending = _Pending(grad, context, base)

    def receive(self, result: Any) -> None:
        """Stores the result that `synchronize` returned for the handle. Autograd must be off."""
        assert self._pending is not None
        (grad, context, base), options = self._pending, self.options
        if grad.is_sparse:
            grad = from_entries(result, grad, options.op, options.process_set)
        elif result is not grad:
            grad.copy_(options.compression.decompress(result, context))
        if base is not None:
            grad = base + grad if grad.is_sparse else grad.add_(base)
        self.set_result(grad)

    def set_result(self, result: torch.Tensor | None) -> None:
        """Writes in place where possible, because the program may hold a reference to `grad`."""
        own = self.param.grad
        if own is None or result is None or own.is_sparse or result.is_sparse:
            own = self.param.grad = result
        elif own is not result:
            own.copy_(result)
        self._result, self._consumed_by = None if own is None else weakref.ref(own), set()

    def clear_pending(self) -> None:
        self.handle = self._pending = None

    def mark_consumed(self, optimizer: int) -> None:
        self._consumed_by.add(optimizer)
        self.is_late = False

    def reset(self) -> None:
        self.passes, self.last_pass = 0, -1
        self.has_local_part = self.is_late = False
        self._result = self._base = None
        self._consumed_by = set()

    def _wait_for_backward_stream(self) -> None:
        """Another parameter's hook may send this gradient, from a different CUDA stream."""
        stream, self._stream = self._stream, None
        if stream is not None and (current := torch.cuda.current_stream(stream.device)) != stream:
            current.wait_stream(stream)

    def _holds_result(self) -> bool:
        """Whether `grad` counts as already reduced.

        A tensor that the program substituted may be local, or derived from the result. Averaging
        again is correct for both, but summing again is not, so other ops treat it as reduced.
        """
        if self._result is None:
            return False
        assume_result = self.options.op != _native.Average and not self._consumed_by
        return assume_result or self._result() is self.param.grad

    def _is_additive(self) -> bool:
        """Whether to reduce only the increment. After a step, `grad` may hold local values."""
        op = self.options.op
        is_linear = op == _native.Sum or (op == _native.Average and not self._consumed_by)
        return is_linear and self._holds_result()
