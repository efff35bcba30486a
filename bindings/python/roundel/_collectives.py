"""The collectives, send and receive, for any framework that has an `Adapter`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Generic

from typing_extensions import TypeAlias

from roundel import _native
from roundel._adapter import Adapter, Tensor
from roundel._arguments import Call, as_group, as_splits, make_outputs, number_as_tensor, reduction
from roundel._compression import Compressor, NoneCompressor, run_compressed
from roundel._fast_path import with_fast_path
from roundel._native import ALLGATHER, ALLREDUCE, ALLTOALL, BROADCAST, RECV, REDUCESCATTER, SEND
from roundel._process_sets import ProcessSet, global_process_set, id_of

_ToResult: TypeAlias = Callable[[tuple[Any, ...]], Any]  # Outputs to the user's result.


def _first(outputs: tuple[Any, ...]) -> Any:
    return outputs[0]


class Collectives(Generic[Tensor]):
    """A framework's package exports these bound methods as its functions."""

    def __init__(self, adapter: Adapter[Tensor]) -> None:
        self._adapter = adapter
        self._framework = _native.framework(adapter)
        for method, collective in (
            (self.allreduce_, ALLREDUCE),
            (self.allreduce_async_, ALLREDUCE),
            (self.broadcast_, BROADCAST),
            (self.broadcast_async_, BROADCAST),
        ):
            setattr(self, method.__name__, with_fast_path(method, self._framework, collective))

    def __reduce__(self) -> tuple[Any, ...]:
        """Lets `roundel.run` pickle a function that refers to one of the bound methods."""
        return type(self), (self._adapter,)

    def allreduce(
        self,
        tensor: Tensor | complex,
        average: bool | None = None,
        name: str | None = None,
        compression: type[Compressor] = NoneCompressor,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
        timeout: float | None = None,
    ) -> Any:
        """Returns `postscale_factor * op(prescale_factor * tensor)` over all members of the set.

        The default `op` is `Average`. `tensor` may also be a Python number.
        """
        details = reduction(average, op, prescale_factor, postscale_factor)
        tensor, context = compression.compress(tensor)
        call = (ALLREDUCE, name, process_set, details)
        inputs, to_result = self._tensor_or_number(call, tensor)
        return compression.decompress(to_result(self._run(call, inputs, timeout)), context)

    def allreduce_(
        self,
        tensor: Tensor,
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
        timeout: float | None = None,
    ) -> Any:
        """Runs `allreduce` in place, and returns `tensor`."""
        details = reduction(average, op, prescale_factor, postscale_factor)
        return _native.run(
            self._framework, ALLREDUCE, name, id_of(process_set), (tensor,), None, details, timeout
        )[0]

    def allreduce_async(
        self,
        tensor: Tensor | complex,
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Starts an `allreduce`, and returns a handle for `synchronize`."""
        details = reduction(average, op, prescale_factor, postscale_factor)
        call = (ALLREDUCE, name, process_set, details)
        return self._submit(call, *self._tensor_or_number(call, tensor))

    def allreduce_async_(
        self,
        tensor: Tensor,
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Starts an in-place `allreduce`, and returns a handle for `synchronize`."""
        details = reduction(average, op, prescale_factor, postscale_factor)
        return _native.submit(
            self._framework, ALLREDUCE, name, id_of(process_set), (tensor,), None, details, None
        )

    def grouped_allreduce(
        self,
        tensors: Sequence[Tensor],
        average: bool | None = None,
        name: str | None = None,
        compression: type[Compressor] = NoneCompressor,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
        timeout: float | None = None,
    ) -> list[Tensor]:
        """Runs `allreduce` on several tensors as one operation, and returns the results."""
        details = reduction(average, op, prescale_factor, postscale_factor)
        call = (ALLREDUCE, name, process_set, details)
        return self._run_compressed(call, tensors, compression, timeout)

    def grouped_allreduce_(
        self,
        tensors: Sequence[Tensor],
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
        timeout: float | None = None,
    ) -> Any:
        """Runs `grouped_allreduce` in place, and returns the tensors."""
        details = reduction(average, op, prescale_factor, postscale_factor)
        set_id, group = id_of(process_set), as_group(tensors)
        return _native.run(self._framework, ALLREDUCE, name, set_id, group, None, details, timeout)

    def grouped_allreduce_async(
        self,
        tensors: Sequence[Tensor],
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Starts a `grouped_allreduce`, and returns a handle for `synchronize`."""
        details = reduction(average, op, prescale_factor, postscale_factor)
        return self._submit((ALLREDUCE, name, process_set, details), as_group(tensors), tuple)

    def grouped_allreduce_async_(
        self,
        tensors: Sequence[Tensor],
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Starts an in-place `grouped_allreduce`, and returns a handle for `synchronize`."""
        details = reduction(average, op, prescale_factor, postscale_factor)
        set_id, group = id_of(process_set), as_group(tensors)
        return _native.submit(self._framework, ALLREDUCE, name, set_id, group, None, details, tuple)

    def allgather(
        self,
        tensor: Tensor,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
        timeout: float | None = None,
    ) -> Any:
        """Concatenates all members' tensors along the first dimension, whose size may differ."""
        return self._run((ALLGATHER, name, process_set, None), (tensor,), timeout)[0]

    def allgather_async(
        self, tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> int:
        """Starts an `allgather`, and returns a handle for `synchronize`."""
        return self._submit((ALLGATHER, name, process_set, None), (tensor,), _first)

    def grouped_allgather(
        self,
        tensors: Sequence[Tensor],
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
        timeout: float | None = None,
    ) -> Any:
        """Runs `allgather` on several tensors as one operation, and returns the results."""
        return self._run((ALLGATHER, name, process_set, None), as_group(tensors), timeout)

    def grouped_allgather_async(
        self,
        tensors: Sequence[Tensor],
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Starts a `grouped_allgather`, and returns a handle for `synchronize`."""
        return self._submit((ALLGATHER, name, process_set, None), as_group(tensors), tuple)

    def broadcast(
        self,
        tensor: Tensor | complex,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
        timeout: float | None = None,
    ) -> Any:
        """Returns the tensor or Python number that `root_rank` passed."""
        call = (BROADCAST, name, process_set, root_rank)
        inputs, to_result = self._tensor_or_number(call, tensor)
        return to_result(self._run(call, inputs, timeout))

    def broadcast_(
        self,
        tensor: Tensor,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
        timeout: float | None = None,
    ) -> Any:
        """Runs `broadcast` in place, and returns `tensor`."""
        request = (self._framework, BROADCAST, name, id_of(process_set), (tensor,), None, root_rank)
        return _native.run(*request, timeout)[0]

    def broadcast_async(
        self,
        tensor: Tensor | complex,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Starts a `broadcast`, and returns a handle for `synchronize`."""
        call = (BROADCAST, name, process_set, root_rank)
        return self._submit(call, *self._tensor_or_number(call, tensor))

    def broadcast_async_(
        self,
        tensor: Tensor,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Starts an in-place `broadcast`, and returns a handle for `synchronize`."""
        return _native.submit(
            self._framework, BROADCAST, name, id_of(process_set), (tensor,), None, root_rank, None
        )

    def alltoall(
        self,
        tensor: Tensor,
        splits: Any = None,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
        timeout: float | None = None,
    ) -> Any:
        """Sends `splits[m]` consecutive rows to member m, or equal parts if `splits` is None.

        Returns:
            The received rows in rank order. With `splits`, a pair of those rows and the number of
            rows from each member.
        """
        pair = self._run((ALLTOALL, name, process_set, splits), (tensor,), timeout)
        return pair[0] if splits is None else pair

    def alltoall_async(
        self,
        tensor: Tensor,
        splits: Any = None,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Starts an `alltoall`. `synchronize` on the handle returns (rows, received splits)."""
        return self._submit((ALLTOALL, name, process_set, splits), (tensor,), tuple)

    def reducescatter(
        self,
        tensor: Tensor,
        name: str | None = None,
        compression: type[Compressor] = NoneCompressor,
        op: int = _native.Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        timeout: float | None = None,
    ) -> Tensor:
        """Reduces with `Sum` or `Average`, and returns this member's share of the rows.

        Of d rows, each of N members gets `d // N`, and the first `d % N` members get one more.
        """
        call = (REDUCESCATTER, name, process_set, (op, prescale_factor, postscale_factor))
        return self._run_compressed(call, [tensor], compression, timeout)[0]

    def reducescatter_async(
        self,
        tensor: Tensor,
        name: str | None = None,
        op: int = _native.Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> int:
        """Starts a `reducescatter`, and returns a handle for `synchronize`."""
        details = (op, prescale_factor, postscale_factor)
        return self._submit((REDUCESCATTER, name, process_set, details), (tensor,), _first)

    def grouped_reducescatter(
        self,
        tensors: Sequence[Tensor],
        name: str | None = None,
        compression: type[Compressor] = NoneCompressor,
        op: int = _native.Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        timeout: float | None = None,
    ) -> list[Tensor]:
        """Runs `reducescatter` on several tensors as one operation, and returns the results."""
        call = (REDUCESCATTER, name, process_set, (op, prescale_factor, postscale_factor))
        return self._run_compressed(call, tensors, compression, timeout)

    def grouped_reducescatter_async(
        self,
        tensors: Sequence[Tensor],
        name: str | None = None,
        op: int = _native.Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> int:
        """Starts a `grouped_reducescatter`, and returns a handle for `synchronize`."""
        details = (op, prescale_factor, postscale_factor)
        return self._submit((REDUCESCATTER, name, process_set, details), as_group(tensors), tuple)

    def send(
        self,
        tensor: Tensor,
        dst: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
        timeout: float | None = None,
    ) -> None:
        """Sends `tensor` to rank `dst`, waiting for its `recv`. `tensor` may then be reused."""
        inputs = (self._adapter.to_input(tensor),)
        _native.run(self._framework, SEND, name, id_of(process_set), inputs, None, dst, timeout)

    def send_async(
        self,
        tensor: Tensor,
        dst: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Starts a `send`, and returns a handle for `synchronize`."""
        return self._submit((SEND, name, process_set, dst), (tensor,), lambda _: None)

    def recv(
        self,
        tensor: Tensor,
        src: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
        timeout: float | None = None,
    ) -> Any:
        """Overwrites `tensor` with the one that rank `src` sends, and returns it."""
        return _native.run(
            self._framework, RECV, name, id_of(process_set), (tensor,), None, src, timeout
        )[0]

    def recv_async(
        self,
        tensor: Tensor,
        src: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Starts a `recv`, and returns a handle for `synchronize`."""
        return _native.submit(
            self._framework, RECV, name, id_of(process_set), (tensor,), None, src, None
        )

    def _tensor_or_number(self, call: Call, value: Any) -> tuple[tuple[Tensor], _ToResult]:
        if (tensor := number_as_tensor(self._adapter, value, call)) is None:
            return (value,), _first
        return (tensor,), lambda outputs: outputs[0].item()

    def _run(self, call: Call, tensors: Sequence[Tensor], timeout: float | None) -> tuple[Any, ...]:
        """Runs a blocking, out-of-place collective. PyTorch overrides this to support autograd."""
        return _native.run(*self._request(call, tensors), timeout)

    def _submit(self, call: Call, tensors: Sequence[Tensor], to_result: _ToResult) -> int:
        return _native.submit(*self._request(call, tensors), to_result)

    def _request(
        self, call: Call, tensors: Sequence[Tensor]
    ) -> tuple[Any, int, str | None, int, tuple[Tensor, ...], tuple[Tensor, ...] | None, Any]:
        collective, name, process_set, details = call
        details = as_splits(details) if collective == ALLTOALL else details
        set_id = id_of(process_set)
        inputs = tuple(map(self._adapter.to_input, tensors))
        outputs = make_outputs(self._adapter, call, inputs)
        return self._framework, collective, name, set_id, inputs, outputs, details

    def _run_compressed(
        self, call: Call, tensors: Any, compression: type[Compressor], timeout: float | None
    ) -> list[Tensor]:
        group = as_group(tensors)
        return run_compressed(lambda packed: self._run(call, packed, timeout), group, compression)
