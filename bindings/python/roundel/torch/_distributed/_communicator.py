"""Runs operations on one group of the runtime, which keeps them in order."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, Union

import torch
from torch import Tensor
from torch._C._autograd import _profiler_enabled
from torch.distributed.constants import default_pg_timeout
from typing_extensions import TypeAlias

from roundel import _membership, _native
from roundel.common.exceptions import DeadlockError
from roundel.torch._adapter import TorchAdapter
from roundel.torch._distributed import NAME
from roundel.torch._distributed._work import CudaWork, PendingWorks, RuntimeWork, Work

Operands: TypeAlias = Union[tuple[Tensor, ...], tuple[tuple[Tensor, ...]]]
"""Tensors, or one tuple with a part for each member. See `_native.run`."""


class _Adapter(TorchAdapter):
    # Like PyTorch's own back ends, hide a collective's writes from autograd.
    overwritten = staticmethod(lambda tensors: None)


FRAMEWORK = _native.framework(_Adapter())
_SPAN_NAMES = {
    _native.ALLREDUCE: "all_reduce",
    _native.ALLGATHER: "all_gather",
    _native.BROADCAST: "broadcast",
    _native.ALLTOALL: "all_to_all",
    _native.REDUCESCATTER: "reduce_scatter",
    _native.BARRIER: "barrier",
    _native.SEND: "send",
    _native.RECV: "recv",
    _native.REDUCE: "reduce",
    _native.GATHER: "gather",
    _native.SCATTER: "scatter",
}


class Communicator:
    """`ranks` are the job's, in the group's order."""

    def __init__(
        self, ranks: tuple[int, ...], rank: int, key: str, label: str | None, timeout: timedelta
    ) -> None:
        self.ranks, self.rank, self.size = ranks, rank, len(ranks)
        order = sorted(range(self.size), key=ranks.__getitem__)
        self.order = None if order == sorted(order) else order
        """The members sorted by job rank, as in the runtime. None if they are in that order."""
        if self.order:
            key += f" in order {hash(ranks):x}"  # Members that disagree must not be matched.
        self._key, self._label = key, label
        self.id = -1
        self.is_connected = self.is_closed = False
        self.pending = PendingWorks()
        self.failure: Exception | None = None
        """The latest error of an asynchronous operation."""
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self.timeout = timeout.total_seconds()
        self._deadline = 0.0 if timeout == default_pg_timeout else self.timeout
        if not _membership.rendezvous.is_catching_up:
            self.connect()

    def connect(self) -> None:
        """Creates the group in the runtime, which blocks until all members have."""
        self.id = _native.group_create(self.ranks, self._key, self.timeout)
        self.is_connected = True
        if self._deadline:
            _native.group_extend_deadline(self.id, self._deadline)

    def disconnect(self) -> None:
        """Call it after the job has ended, and before the next one reuses its handles."""
        self.is_connected = False
        for work in list(self.pending):
            work.complete()
        self.failure = None

    def extend_deadline(self, timeout: float) -> None:
        """Lets a timeout that the program has chosen win over the job's stall deadline."""
        if timeout > self._deadline:
            self._deadline = timeout
            if self.is_connected:
                _native.group_extend_deadline(self.id, timeout)

    def job_rank(self, rank: int) -> int:
        if not 0 <= rank < self.size:
            raise ValueError(f"there is no rank {rank} in a group of {self.size}")
        return self.ranks[rank]

    def finish_earlier(self) -> None:
        """Call it before using a tensor in Python, which the runtime cannot put in order."""
        self.pending.complete_collectives()

    def run(
        self,
        collective: int,
        inputs: Operands,
        outputs: Operands | None,
        details: Any,
        timeout: float,
    ) -> tuple[Tensor, ...]:
        """Blocks until the operation is done, and returns its outputs."""
        self.check_open()
        arguments = FRAMEWORK, collective, self._label, self.id, inputs, outputs, details, timeout
        if not (self.pending or _profiler_enabled()):
            return _native.run(*arguments)
        with _span(collective):
            results = _native.run(*arguments)
        self.pending.sweep()
        return results

    def run_on_stream(
        self,
        collective: int,
        inputs: Operands,
        outputs: Operands | None,
        details: Any,
        timeout: float,
    ) -> None:
        """Returns once the current CUDA stream waits for the operation."""
        self.check_open()
        arguments = FRAMEWORK, collective, self._label, self.id, inputs, outputs, details, tuple
        with _span(collective):
            _native.wait_on_stream(_native.submit(*arguments), timeout)

    def start(
        self,
        collective: int,
        inputs: Operands,
        outputs: Operands | None,
        details: Any,
        results: list[Tensor],
        timeout: float,
        device: torch.device | None,
        tag: int | None = None,
    ) -> Work:
        """`device` is None for the CPU. `results` are what the work's future gives."""
        self.check_open()
        name = ", ".join(filter(None, (self._label, f"tag {tag}"))) if tag else self._label
        arguments = FRAMEWORK, collective, name, self.id, inputs, outputs, details, tuple
        # Collectives finish in order, and so do the transfers with one peer and tag.
        queue = None if tag is None else (collective, details, tag)
        work: RuntimeWork
        if device is None and not _profiler_enabled():
            work = RuntimeWork(self, _native.submit(*arguments), results, timeout, queue)
        elif device is None:
            with _span(collective):
                work = RuntimeWork(self, _native.submit(*arguments), results, timeout, queue)
        else:
            with _span(collective), self._side_stream(device, inputs, outputs or ()) as stream:
                work = CudaWork(self, _native.submit(*arguments), results, timeout, queue, stream)
        self.pending.add(work)
        return work

    def check_open(self) -> None:
        if self.is_connected:
            return
        if self.is_closed:  # A later job may use the same id.
            raise ValueError("this process group has been destroyed")
        raise DeadlockError(
            "this worker has joined an elastic job late, so no other rank would answer a call of "
            "torch.distributed outside the elastic function. Move the call into that function"
        )

    @contextlib.contextmanager
    def _side_stream(self, device: torch.device, *used: Operands) -> Iterator[torch.cuda.Stream]:
        """Lets the caller's stream go on computing while the operation runs."""
        if device not in self._streams:
            self._streams[device] = torch.cuda.Stream(device)
        stream = self._streams[device]
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(stream):
            yield stream
        for each in itertools.chain(*used):
            for tensor in each if isinstance(each, tuple) else (each,):
                tensor.record_stream(stream)


def _span(collective: int) -> contextlib.AbstractContextManager[Any]:
    if not _profiler_enabled():
        return contextlib.nullcontext()
    return torch.profiler.record_function(f"{NAME}:{_SPAN_NAMES[collective]}")
