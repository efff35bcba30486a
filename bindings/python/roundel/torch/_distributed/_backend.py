"""One group's back end: the methods that PyTorch calls, with PyTorch's names and arguments."""

from collections.abc import Callable, Hashable
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch import Tensor

from roundel import _codes, _job, _native
from roundel.common.exceptions import DeadlockError
from roundel.torch._adapter import TorchAdapter
from roundel.torch._distributed import NAME, _plans
from roundel.torch._distributed._names import Names
from roundel.torch._distributed._plans import Plan
from roundel.torch._distributed._work import Work, unsettled


class _Adapter(TorchAdapter):
    # As with PyTorch's own back ends, autograd is not to notice what a collective writes.
    overwritten = staticmethod(lambda tensors: None)

    def view(self, tensor: object, to_be_overwritten: bool) -> Any:
        if isinstance(tensor, Tensor) and tensor.is_sparse:
            raise NotImplementedError(f"{NAME} does not support sparse tensors")
        return super().view(tensor, to_be_overwritten)


FRAMEWORK = _native.framework(_Adapter())
_BARRIER = Plan(_codes.BARRIER, (), None, None, [])


class Backend(torch._C._distributed_c10d.Backend):
    """Ranks in the arguments are those within the group. A call that has waited returns no work."""

    # Before PyTorch 2.16, the inherited properties recurse without end.
    supports_coalescing = supports_splitting = supports_shrinking = False
    supports_reconfigure = supports_window = _supports_time_estimate = False

    def __init__(
        self,
        ranks: tuple[int, ...],
        rank: int,
        set_id: int,
        label: str,
        timeout: timedelta,
        on_close: Callable[["Backend"], None],
    ) -> None:
        super().__init__(rank, len(ranks))
        self._ranks, self._rank, self._size = ranks, rank, len(ranks)
        self._set_id = set_id
        self._names = Names(label)
        self._on_close = on_close
        self._is_closed = False
        self.set_timeout(timeout)

    def getBackendName(self) -> str:  # noqa: N802
        return NAME

    def set_timeout(self, timeout: timedelta) -> None:
        self.timeout = timeout.total_seconds()

    def allreduce(self, tensors: list[Tensor], opts: Any) -> Work | None:
        details = _plans.reduction(opts.reduceOp, tensors)
        return self._call(_plans.in_place(_codes.ALLREDUCE, tensors, details), opts)

    allreduce_coalesced = allreduce_sparse = allreduce

    def broadcast(self, tensors: list[Tensor], opts: Any) -> Work | None:
        root = self._global(opts.rootRank)
        return self._call(_plans.in_place(_codes.BROADCAST, tensors, root), opts)

    def reduce(self, tensors: list[Tensor], opts: Any) -> Work | None:
        plan = _plans.reduce(_only(tensors), opts.reduceOp, opts.rootRank == self._rank)
        return self._call(plan, opts, f"reduce to rank {self._global(opts.rootRank)}")

    def allgather(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any
    ) -> Work | None:
        return self._call(_plans.all_gather(outputs, inputs, self._size), opts)

    def allgather_coalesced(
        self, by_member: list[list[Tensor]], inputs: list[Tensor], opts: Any
    ) -> Work | None:
        return self.allgather([list(each) for each in zip(*by_member, strict=True)], inputs, opts)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Work | None:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any
    ) -> Work | None:
        return self._call(_plans.all_gather_single(outputs, inputs, self._size), opts)

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Work | None:
        parts = _only(outputs) if outputs else []
        plan = _plans.gather(parts, _only(inputs), opts.rootRank, self._rank, self._size)
        return self._call(plan, opts, f"gather to rank {self._global(opts.rootRank)}")

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Work | None:
        plan = _plans.gather_single(output, tensor, opts.rootRank, self._rank, self._size)
        return self._call(plan, opts, f"gather to rank {self._global(opts.rootRank)}")

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Work | None:
        parts = _only(inputs) if inputs else []
        plan = _plans.scatter(_only(outputs), parts, opts.rootRank, self._rank, self._size)
        return self._call(plan, opts, f"scatter from rank {self._global(opts.rootRank)}")

    def reduce_scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any
    ) -> Work | None:
        output, parts = _only(outputs), _only(inputs)
        plan = _plans.reduce_scatter(output, parts, opts.reduceOp, self._rank, self._size)
        return self._call(plan, opts)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Work | None:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any
    ) -> Work | None:
        plan = _plans.reduce_scatter_single(outputs, inputs, opts.reduceOp, self._rank, self._size)
        return self._call(plan, opts)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any) -> Work | None:
        return self._call(_plans.all_to_all(outputs, inputs, self._ranks), opts)

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, wanted: list[int], given: list[int], opts: Any
    ) -> Work | None:
        plan = _plans.all_to_all_single(output, tensor, wanted, given, self._ranks)
        return self._call(plan, opts)

    def barrier(self, opts: Any) -> Work | None:
        """As with Gloo, the outputs of earlier collectives are in place once it has ended."""
        earlier = unsettled(queue=self)

        def settle_earlier(_: object) -> None:
            for work in earlier:
                work.settle()

        return self._call(_BARRIER._replace(finish=settle_earlier), opts)

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool) -> None:
        """Any barrier names all the ranks that are missing."""
        if work := self.barrier(opts):
            work.wait()

    def send(self, tensors: list[Tensor], peer: int, tag: int) -> Work:
        return self._transfer(_plans.send(_only(tensors), self._global(peer)), tag, None)

    def recv(self, tensors: list[Tensor], peer: int, tag: int) -> Work:
        plan = _plans.in_place(_codes.RECV, [_only(tensors)], self._global(peer))
        return self._transfer(plan, tag, peer)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        raise NotImplementedError(f"{NAME} does not support a recv from any source; give src")

    def shutdown(self) -> None:
        self._is_closed = True
        self._on_close(self)

    def abort(self) -> None:
        """There is no way to abort less than the job."""
        if _native.is_initialized():
            _job.abort("its process group was aborted")
        self.shutdown()

    def _global(self, rank: int) -> int:
        if not 0 <= rank < self._size:
            raise ValueError(f"there is no rank {rank} in a group of {self._size}")
        return self._ranks[rank]

    def _name(self, purpose: str, channel: Hashable = None) -> str | None:
        if self._is_closed:  # Its set's id may since have gone to other ranks.
            raise ValueError("this process group has been destroyed")
        return self._names.next(purpose, channel)

    def _call(self, plan: Plan, opts: Any, purpose: str = "") -> Work | None:
        """`purpose` is what the ranks must agree on beyond what the runtime compares."""
        if getattr(opts, "config", None) is not None:
            raise NotImplementedError(f"{NAME} does not support a collective's config")
        timeout = opts.timeout.total_seconds()
        if timeout <= 0:
            timeout = self.timeout
        if opts.asyncOp:
            return self._start(plan, purpose, timeout, queue=self)
        name = self._name(purpose)
        collective, inputs, outputs, details, _, finish = plan
        try:
            made = _native.run(
                FRAMEWORK, collective, name, self._set_id, inputs, outputs, details, timeout
            )
        except DeadlockError:
            self._names.take_back(name, purpose)
            raise
        finish(made)
        return None

    def _transfer(self, plan: Plan, tag: int, source: int | None) -> Work:
        channel = (plan.collective, plan.details)
        purpose = f"tag {tag}" if tag else ""
        return self._start(plan, purpose, self.timeout, (self, channel, tag), channel, source)

    def _start(
        self,
        plan: Plan,
        purpose: str,
        timeout: float,
        queue: Hashable,
        channel: Hashable = None,
        source: int | None = None,
    ) -> Work:
        name = self._name(purpose, channel)
        collective, inputs, outputs, details, results, finish = plan
        handle = _native.submit(
            FRAMEWORK, collective, name, self._set_id, inputs, outputs, details, finish
        )
        on_deadlock = partial(self._names.take_back, name, purpose, channel)
        return Work(handle, results, timeout, queue, source, on_deadlock)


def _only(items: list[Any]) -> Any:
    if len(items) != 1:
        raise NotImplementedError(f"{NAME} takes one tensor a rank here, not {len(items)}")
    return items[0]
