"""The back end of one process group. PyTorch defines the names and arguments of its methods."""

from collections import Counter
from collections.abc import Callable, Hashable
from datetime import timedelta
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from roundel import _job, _native
from roundel.common.exceptions import DeadlockError
from roundel.torch._adapter import TorchAdapter
from roundel.torch._distributed import NAME, _operations
from roundel.torch._distributed._operations import Operation, Tensors
from roundel.torch._distributed._work import Work, pending_works

_Result: TypeAlias = Work | None  # A synchronous call blocks and returns None.


class _Adapter(TorchAdapter):
    # Like PyTorch's own back ends, hide a collective's writes from autograd.
    overwritten = staticmethod(lambda tensors: None)

    def view(self, tensor: object, to_be_overwritten: bool) -> Any:
        if isinstance(tensor, Tensor) and tensor.is_sparse:
            raise NotImplementedError(f"{NAME} does not support sparse tensors")
        return super().view(tensor, to_be_overwritten)


FRAMEWORK = _native.framework(_Adapter())
_REFUSALS = (ValueError, TypeError, NotImplementedError)  # Of a call that was never submitted.
_BARRIER = Operation(_native.BARRIER, (), None, None, [])


class _OperationNames:
    """Numbers named calls, because the runtime rejects a name that is still in flight.

    Calls without a label stay unnamed, and the runtime matches them by their order.
    """

    def __init__(self, group_label: str) -> None:
        self._group_label = group_label
        self._calls: Counter[tuple[str, Hashable]] = Counter()

    def next(self, label: str, channel: Hashable = None) -> str | None:
        if not label and not self._group_label:
            return None
        self._calls[label, channel] += 1
        return self._latest(label, channel)

    def release(self, name: str | None, label: str, channel: Hashable = None) -> None:
        """Takes back the number of a call that the other ranks will never be paired with."""
        if name == self._latest(label, channel):
            self._calls[label, channel] -= 1

    def _latest(self, label: str, channel: Hashable) -> str:
        call = f"call {self._calls[label, channel]}"
        return ", ".join(filter(None, (self._group_label, label, call)))


class Backend(torch._C._distributed_c10d.Backend):
    """Rank arguments are relative to the group."""

    # Before PyTorch 2.16, the inherited properties recurse without end.
    supports_coalescing = supports_splitting = supports_shrinking = False
    supports_reconfigure = supports_window = _supports_time_estimate = False

    def __init__(
        self,
        ranks: tuple[int, ...],
        rank: int,
        set_id: int,
        group_label: str,
        timeout: timedelta,
        on_close: Callable[["Backend"], None],
    ) -> None:
        super().__init__(rank, len(ranks))
        self._ranks, self._rank, self._size = ranks, rank, len(ranks)
        self._set_id = set_id
        self._names = _OperationNames(group_label)
        self._on_close = on_close
        self._is_closed = False
        self.set_timeout(timeout)

    def getBackendName(self) -> str:  # noqa: N802
        return NAME

    def set_timeout(self, timeout: timedelta) -> None:
        self.timeout = timeout.total_seconds()

    def allreduce(self, tensors: Tensors, opts: Any) -> _Result:
        details = _operations.reduction(opts.reduceOp, tensors)
        return self._call(_operations.in_place(_native.ALLREDUCE, tensors, details), opts)

    allreduce_coalesced = allreduce_sparse = allreduce

    def broadcast(self, tensors: Tensors, opts: Any) -> _Result:
        root = self._global_rank(opts.rootRank)
        return self._call(_operations.in_place(_native.BROADCAST, tensors, root), opts)

    def reduce(self, tensors: Tensors, opts: Any) -> _Result:
        op = _operations.reduce(_only(tensors), opts.reduceOp, opts.rootRank == self._rank)
        return self._call(op, opts, f"reduce to rank {self._global_rank(opts.rootRank)}")

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> _Result:
        return self._call(_operations.all_gather(outputs, inputs, self._size), opts)

    def allgather_coalesced(self, by_member: list[Tensors], inputs: Tensors, opts: Any) -> _Result:
        return self.allgather([list(each) for each in zip(*by_member, strict=True)], inputs, opts)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> _Result:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> _Result:
        return self._call(_operations.all_gather_single(outputs, inputs, self._size), opts)

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> _Result:
        parts = _only(outputs) if outputs else []
        op = _operations.gather(parts, _only(inputs), opts.rootRank, self._rank, self._size)
        return self._call(op, opts, f"gather to rank {self._global_rank(opts.rootRank)}")

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> _Result:
        op = _operations.gather_single(output, tensor, opts.rootRank, self._rank, self._size)
        return self._call(op, opts, f"gather to rank {self._global_rank(opts.rootRank)}")

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> _Result:
        parts = _only(inputs) if inputs else []
        op = _operations.scatter(_only(outputs), parts, opts.rootRank, self._rank, self._size)
        return self._call(op, opts, f"scatter from rank {self._global_rank(opts.rootRank)}")

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> _Result:
        output, parts = _only(outputs), _only(inputs)
        op = _operations.reduce_scatter(output, parts, opts.reduceOp, self._rank, self._size)
        return self._call(op, opts)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any) -> _Result:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any
    ) -> _Result:
        op = _operations.reduce_scatter_single(
            outputs, inputs, opts.reduceOp, self._rank, self._size
        )
        return self._call(op, opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any) -> _Result:
        return self._call(_operations.all_to_all(outputs, inputs, self._ranks), opts)

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, out_splits: list[int], in_splits: list[int], opts: Any
    ) -> _Result:
        op = _operations.all_to_all_single(output, tensor, out_splits, in_splits, self._ranks)
        return self._call(op, opts)

    def barrier(self, opts: Any) -> _Result:
        """As with Gloo, the barrier also completes the group's earlier asynchronous collectives."""
        earlier = pending_works(queue=self)

        def complete_earlier(_: object) -> None:
            for work in earlier:
                work.complete()

        return self._call(_BARRIER._replace(finish=complete_earlier), opts)

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool) -> None:
        """An ordinary barrier is enough, because its timeout error names every missing rank."""
        if work := self.barrier(opts):
            work.wait()

    def send(self, tensors: Tensors, peer: int, tag: int) -> Work:
        return self._transfer(_operations.send(_only(tensors), self._global_rank(peer)), tag, None)

    def recv(self, tensors: Tensors, peer: int, tag: int) -> Work:
        op = _operations.in_place(_native.RECV, [_only(tensors)], self._global_rank(peer))
        return self._transfer(op, tag, peer)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        raise NotImplementedError(f"{NAME} does not support a recv from any source; give src")

    def shutdown(self) -> None:
        self._is_closed = True
        self._on_close(self)

    def abort(self) -> None:
        """Aborts the whole job, because the runtime cannot abort a single process set."""
        if _native.is_initialized():
            _job.abort("its process group was aborted")
        self.shutdown()

    def _global_rank(self, rank: int) -> int:
        if not 0 <= rank < self._size:
            raise ValueError(f"there is no rank {rank} in a group of {self._size}")
        return self._ranks[rank]

    def _next_name(self, label: str, channel: Hashable = None) -> str | None:
        if self._is_closed:  # The process set's id may have been reused for other ranks.
            raise ValueError("this process group has been destroyed")
        return self._names.next(label, channel)

    def _call(self, op: Operation, opts: Any, label: str = "") -> _Result:
        """`label` goes into the name, for what must match but the runtime does not compare."""
        if getattr(opts, "config", None) is not None:
            raise NotImplementedError(f"{NAME} does not support a collective's config")
        timeout = opts.timeout.total_seconds()
        if timeout <= 0:
            timeout = self.timeout
        if opts.asyncOp:
            return self._start(op, label, timeout, queue=self)
        name = self._next_name(label)
        collective, inputs, outputs, details, _, finish = op
        try:
            produced = _native.run(
                FRAMEWORK, collective, name, self._set_id, inputs, outputs, details, timeout
            )
        except (DeadlockError, *_REFUSALS):
            self._names.release(name, label)
            raise
        finish(produced)
        return None

    def _transfer(self, op: Operation, tag: int, source: int | None) -> Work:
        channel = (op.collective, op.details)
        label = f"tag {tag}" if tag else ""
        return self._start(op, label, self.timeout, (self, channel, tag), channel, source)

    def _start(
        self,
        op: Operation,
        label: str,
        timeout: float,
        queue: Hashable,
        channel: Hashable = None,
        source: int | None = None,
    ) -> Work:
        name = self._next_name(label, channel)
        collective, inputs, outputs, details, results, finish = op
        release_name = partial(self._names.release, name, label, channel)
        try:
            handle = _native.submit(
                FRAMEWORK, collective, name, self._set_id, inputs, outputs, details, finish
            )
        except _REFUSALS:
            release_name()
            raise
        return Work(handle, results, timeout, queue, source, release_name)


def _only(items: list[Any]) -> Any:
    if len(items) != 1:
        raise NotImplementedError(f"{NAME} takes one tensor a rank here, not {len(items)}")
    return items[0]
