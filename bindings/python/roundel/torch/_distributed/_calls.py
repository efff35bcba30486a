"""Expresses each call of `torch.distributed` as an operation of the runtime."""

from __future__ import annotations

import traceback
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, Optional

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from typing_extensions import TypeAlias

from roundel import _job, _native
from roundel._compat import zip_strict
from roundel.torch._distributed import NAME, _groups
from roundel.torch._distributed._communicator import Communicator, Operands
from roundel.torch._distributed._reductions import (
    allreduce_copies,
    allreduce_list,
    allreduce_sparse,
    may_overlap,
    to_reduction,
)
from roundel.torch._distributed._self_transfers import SelfTransfers
from roundel.torch._distributed._work import Work

Tensors: TypeAlias = list[Tensor]
Result: TypeAlias = Optional[Work]  # A blocking call returns None.

_UNSET = timedelta(0)


class Calls:
    """PyTorch defines the names and arguments of the methods. Ranks are relative to the group."""

    def attach(self, communicator: Communicator) -> None:
        self.communicator = communicator
        self._self_transfers = SelfTransfers()
        self._coalesced: list[Work] | None = None
        self._collectives = 0

    def getBackendName(self) -> str:  # noqa: N802
        return NAME

    def _get_sequence_number_for_group(self) -> int:
        """`TORCH_DISTRIBUTED_DEBUG=DETAIL` compares it between the ranks."""
        return self._collectives

    def set_timeout(self, timeout: timedelta) -> None:
        self.communicator.timeout = timeout.total_seconds()
        self.communicator.extend_deadline(self.communicator.timeout)

    def shutdown(self) -> None:
        _groups.close(self.communicator)

    def abort(self) -> None:
        """Aborts the whole job, because the runtime cannot abort a single group."""
        if _native.is_initialized():
            _job.abort("its process group was aborted")
        self.shutdown()

    def allreduce(self, tensors: Tensors, opts: Any) -> Result:
        tensor, op = tensors[0], opts.reduceOp
        if len(tensors) > 1:
            allreduce_list(self.communicator, tensors, op, self._timeout_of(opts))
        elif tensor.is_sparse:
            allreduce_sparse(self.communicator, tensor, op, self._timeout_of(opts))
        else:
            details = to_reduction(op, tensor)
            given = _alone(tensor)
            return self._call(_native.ALLREDUCE, given, None, details, tensors, tensor, opts)
        return Work(tensors)

    allreduce_sparse = allreduce

    def allreduce_coalesced(self, tensors: Tensors, opts: Any) -> Result:
        if not tensors:
            raise ValueError("all_reduce_coalesced needs at least one tensor")
        if _mixes_bool(tensors):
            return _joined(tensors, [self.allreduce([each], opts) for each in tensors])
        details = to_reduction(opts.reduceOp, tensors[0])
        if may_overlap(tensors):
            allreduce_copies(self.communicator, tensors, details, self._timeout_of(opts))
            return Work(tensors)
        return self._call(_native.ALLREDUCE, (*tensors,), None, details, tensors, tensors[0], opts)

    def broadcast(self, tensors: Tensors, opts: Any) -> Result:
        root, source = self._root_of(opts), tensors[opts.rootTensor]
        if opts.rootRank == self.communicator.rank and 0 in source.stride():
            self.communicator.finish_earlier()
            source = source.contiguous()  # The runtime refuses to overwrite an expanded tensor.
        if len(tensors) == 1:
            return self._call(_native.BROADCAST, _alone(source), None, root, tensors, source, opts)
        inputs = (source,) * len(tensors) if opts.rootRank == self.communicator.rank else tensors
        return self._call(_native.BROADCAST, (*inputs,), (*tensors,), root, tensors, source, opts)

    def reduce(self, tensors: Tensors, opts: Any) -> Result:
        tensor = _only(tensors)
        details = (*to_reduction(opts.reduceOp, tensor), self._root_of(opts))
        return self._call(_native.REDUCE, _alone(tensor), None, details, tensors, tensor, opts)

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Result:
        """As on Gloo, each output list gets all inputs of the first member, then of the next."""
        lists = [each[index :: len(inputs)] for each in outputs for index in range(len(inputs))]
        return self._allgather_lists(lists, inputs * len(outputs), opts)

    def allgather_coalesced(self, by_member: list[Tensors], inputs: Tensors, opts: Any) -> Result:
        return self._allgather_lists([[*each] for each in zip_strict(*by_member)], inputs, opts)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Result:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Result:
        given = self._readable(inputs)
        wholes = self._wholes(outputs)
        return self._call(_native.ALLGATHER, given, wholes, None, outputs, inputs[0], opts)

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Result:
        tensor, parts = _only(inputs), _only(outputs) if outputs else []
        given = self._readable(inputs), self._parts(parts) if parts else ()
        return self._call(_native.GATHER, *given, self._root_of(opts), parts, tensor, opts)

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Result:
        outputs = [output] if opts.rootRank == self.communicator.rank else []
        given = self._readable([tensor]), self._wholes(outputs)
        return self._call(_native.GATHER, *given, self._root_of(opts), outputs, tensor, opts)

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Result:
        output = _only(outputs)
        parts = self._parts(self._readable(_only(inputs))) if inputs else ()
        root = self._root_of(opts)
        return self._call(_native.SCATTER, parts, (output,), root, outputs, output, opts)

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Result:
        output, parts = _only(outputs), self._parts(self._readable(_only(inputs)))
        details = to_reduction(opts.reduceOp, output)
        return self._call(_native.REDUCESCATTER, parts, (output,), details, outputs, output, opts)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Result:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any
    ) -> Result:
        # Only a single input can have parts.
        if len(inputs) > 1 and (self.communicator.order or _mixes_bool(inputs)):
            pairs = zip_strict(outputs, inputs)
            return _joined(outputs, [self.reduce_scatter_single(*pair, opts) for pair in pairs])
        given = self._wholes(self._readable(inputs)), (*outputs,)
        details = to_reduction(opts.reduceOp, inputs[0])
        return self._call(_native.REDUCESCATTER, *given, details, outputs, inputs[0], opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Result:
        given = self._parts(self._readable(inputs)), self._parts(outputs)
        return self._call(_native.ALLTOALL, *given, None, outputs, inputs[0], opts)

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, out_splits: list[int], in_splits: list[int], opts: Any
    ) -> Result:
        size = self.communicator.size
        splits = _split_rows("input", tensor, in_splits, size)
        inputs: Operands = self._readable([tensor])
        outputs: Operands = (output,)
        if out_splits or in_splits or self.communicator.order:
            outputs = self._parts(output.split(_split_rows("output", output, out_splits, size)))
        if self.communicator.order:
            inputs = self._parts(self._readable([tensor])[0].split(splits))
        return self._call(_native.ALLTOALL, inputs, outputs, (*splits,), [output], tensor, opts)

    def barrier(self, opts: Any) -> Result:
        return self._call(_native.BARRIER, (), None, None, [], None, opts)

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool) -> None:
        """An ordinary barrier is enough, because its timeout error names every missing rank."""
        self.communicator.run(_native.BARRIER, (), None, None, self._timeout_of(opts))

    def send(self, tensors: Tensors, peer: int, tag: int) -> Work:
        return self._transfer(_native.SEND, self._readable(tensors), peer, tag)

    def recv(self, tensors: Tensors, peer: int, tag: int) -> Work:
        work = self._transfer(_native.RECV, tensors, peer, tag)
        work.source = peer
        return work

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self._transfer(_native.RECV, tensors, None, tag)

    def start_coalescing(self) -> None:
        """The runtime fuses calls by itself, so this only collects their works."""
        self._coalesced = []

    def end_coalescing(self) -> Work:
        works, self._coalesced = self._coalesced or [], None
        return Work([], tuple(works))

    def is_blocking(self, opts: Any) -> bool:
        return not opts.asyncOp

    def hand_over(self, work: Work) -> Work:
        """Sees each work before PyTorch gets it."""
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def _call(
        self,
        collective: int,
        inputs: Operands,
        outputs: Operands | None,
        details: Any,
        results: Tensors,
        example: Tensor | None,
        opts: Any,
    ) -> Result:
        """`example` is any of the tensors, and tells their device."""
        communicator, timeout = self.communicator, self._timeout_of(opts)
        if not communicator.is_connected and _may_skip(collective, communicator):
            for each in results if collective == _native.ALLGATHER else ():
                each.copy_(example)  # type: ignore[arg-type]
            return self.hand_over(Work(results))
        device = example.device if example is not None and example.is_cuda else None
        is_blocking = self.is_blocking(opts)
        self._collectives += 1
        if is_blocking and device is None:
            communicator.run(collective, inputs, outputs, details, timeout)
        elif is_blocking:
            communicator.run_on_stream(collective, inputs, outputs, details, timeout)
        else:
            arguments = collective, inputs, outputs, details, results, timeout, device
            return self.hand_over(communicator.start(*arguments))
        return None

    def _transfer(self, kind: int, tensors: Sequence[Tensor], peer: int | None, tag: int) -> Work:
        communicator, tensor = self.communicator, _only(tensors)
        if peer == communicator.rank:
            communicator.finish_earlier()
            return self.hand_over(self._self_transfers.start(tensor, tag, kind == _native.SEND))
        rank = ... if peer is None else communicator.job_rank(peer)  # `...` is any rank.
        device = tensor.device if tensor.is_cuda else None
        arguments = kind, _alone(tensor), None, rank, [tensor], communicator.timeout, device, tag
        return self.hand_over(communicator.start(*arguments))

    def _allgather_lists(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Result:
        parts = tuple(part for each in outputs for part in self._in_order(each))
        results = [part for each in outputs for part in each]
        given = self._readable(inputs), (parts,)
        return self._call(_native.ALLGATHER, *given, None, results, inputs[0], opts)

    def _timeout_of(self, opts: Any) -> float:
        if (timeout := opts.timeout) <= _UNSET:
            return self.communicator.timeout
        seconds: float = timeout.total_seconds()
        self.communicator.extend_deadline(seconds)
        return seconds

    def _root_of(self, opts: Any) -> int:
        return self.communicator.job_rank(opts.rootRank)

    def _readable(self, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Copies a tensor whose sign or conjugation PyTorch applies lazily."""
        if any(each.is_neg() or each.is_conj() for each in tensors):
            self.communicator.finish_earlier()
            return tuple(each.detach().resolve_conj().resolve_neg() for each in tensors)
        return (*tensors,)

    def _in_order(self, parts: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Puts the members' parts into the runtime's order."""
        size, order = self.communicator.size, self.communicator.order
        if len(parts) != size:
            raise ValueError(f"the list has {len(parts)} tensors for a group of {size}")
        return tuple(parts[member] for member in order) if order else (*parts,)

    def _parts(self, parts: Sequence[Tensor]) -> Operands:
        return (self._in_order(parts),)

    def _wholes(self, tensors: Sequence[Tensor]) -> Operands:
        """Takes tensors that have an equal part for each member."""
        if not self.communicator.order or not tensors:
            return (*tensors,)
        size = self.communicator.size
        return (tuple(part for each in tensors for part in self._in_order(_cut(each, size))),)


def _alone(tensor: Tensor) -> tuple[Tensor]:
    """Lets a scalar pair with another rank's tensor of one element."""
    return (tensor if tensor.ndim else tensor.unsqueeze(0),)


def _mixes_bool(tensors: Tensors) -> bool:
    """The sum of bool tensors is another op of the runtime than that of numbers."""
    return len({each.dtype is torch.bool for each in tensors}) > 1


def _joined(results: Tensors, works: list[Result]) -> Work:
    return Work(results, tuple(filter(None, works)))


def _may_skip(collective: int, communicator: Communicator) -> bool:
    """Whether a worker that has joined an elastic job late can do without the other ranks.

    DDP's constructor only compares shapes and broadcasts weights, which the state brings too.
    """
    constructor = DistributedDataParallel.__init__.__code__
    callers = (frame.f_code for frame, _ in traceback.walk_stack(None))
    return not communicator.is_closed and (collective == _native.BARRIER or constructor in callers)


def _cut(whole: Tensor, size: int) -> Sequence[Tensor]:
    if whole.numel() % size != 0:
        raise ValueError(f"a tensor of shape {list(whole.shape)} has no {size} equal parts")
    has_rows = whole.dim() > 0 and len(whole) % size == 0
    return (whole if has_rows else whole.view(-1)).detach().tensor_split(size)


def _split_rows(side: str, tensor: Tensor, splits: list[int], size: int) -> list[int]:
    rows = splits or [len(tensor) // size] * size
    if len(rows) != size or sum(rows) != len(tensor):
        how = f"as {splits}" if splits else "equally"
        raise ValueError(
            f"all_to_all: the {side}'s {len(tensor)} rows do not split {how} among {size} ranks"
        )
    return rows


def _only(items: Sequence[Any]) -> Any:
    if len(items) != 1:
        raise NotImplementedError(f"{NAME} takes one tensor a rank here, not {len(items)}")
    return items[0]
