"""The collectives with Horovod's signatures, for any framework that has an `Adapter`."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from roundel import _native
from roundel._adapter import Adapter, Functions, Tensor
from roundel._arguments import (
    Reduction,
    as_group,
    as_splits,
    is_number,
    make_outputs,
    number_as_tensor,
    reduction,
)
from roundel._compression import Compressor, NoneCompressor
from roundel._fast_path import with_fast_path
from roundel._native import ALLGATHER, ALLREDUCE, ALLTOALL, BROADCAST, REDUCESCATTER, Average
from roundel._process_sets import ProcessSet, global_process_set, id_of

_ToResult: TypeAlias = Callable[[tuple[Any, ...]], Any]  # Outputs to the user's result.

_first: _ToResult = operator.itemgetter(0)


def _first_as_number(outputs: tuple[Any, ...]) -> Any:
    return outputs[0].item()


class Collectives(Functions[Tensor]):
    def __init__(self, adapter: Adapter[Tensor]) -> None:
        super().__init__(adapter)
        for method, collective in (
            (self.allreduce_, ALLREDUCE),
            (self.allreduce_async_, ALLREDUCE),
            (self.broadcast_, BROADCAST),
            (self.broadcast_async_, BROADCAST),
        ):
            setattr(self, method.__name__, with_fast_path(method, self._framework, collective))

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
        inputs, to_result = self._tensor_or_number(tensor, ALLREDUCE, details)
        result = to_result(self._run(ALLREDUCE, inputs, name, process_set, details, timeout))
        return compression.decompress(result, context)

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
        inputs, to_result = self._tensor_or_number(tensor, ALLREDUCE, details)
        return self._submit(ALLREDUCE, inputs, name, process_set, details, to_result)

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
        return self._run_compressed(
            ALLREDUCE, tensors, name, compression, process_set, details, timeout
        )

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
        return self._submit(ALLREDUCE, as_group(tensors), name, process_set, details, tuple)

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
        return self._run(ALLGATHER, (tensor,), name, process_set, None, timeout)[0]

    def allgather_async(
        self, tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> int:
        """Starts an `allgather`, and returns a handle for `synchronize`."""
        return self._submit(ALLGATHER, (tensor,), name, process_set, None, _first)

    def grouped_allgather(
        self,
        tensors: Sequence[Tensor],
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
        timeout: float | None = None,
    ) -> Any:
        """Runs `allgather` on several tensors as one operation, and returns the results."""
        return self._run(ALLGATHER, as_group(tensors), name, process_set, None, timeout)

    def grouped_allgather_async(
        self,
        tensors: Sequence[Tensor],
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Starts a `grouped_allgather`, and returns a handle for `synchronize`."""
        return self._submit(ALLGATHER, as_group(tensors), name, process_set, None, tuple)

    def broadcast(
        self,
        tensor: Tensor | complex,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
        timeout: float | None = None,
    ) -> Any:
        """Returns the tensor or Python number that `root_rank` passed."""
        inputs, to_result = self._tensor_or_number(tensor, BROADCAST, root_rank)
        return to_result(self._run(BROADCAST, inputs, name, process_set, root_rank, timeout))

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
        inputs, to_result = self._tensor_or_number(tensor, BROADCAST, root_rank)
        return self._submit(BROADCAST, inputs, name, process_set, root_rank, to_result)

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
        pair = self._run(ALLTOALL, (tensor,), name, process_set, as_splits(splits), timeout)
        return pair[0] if splits is None else pair

    def alltoall_async(
        self,
        tensor: Tensor,
        splits: Any = None,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Starts an `alltoall`. `synchronize` on the handle returns (rows, received splits)."""
        return self._submit(ALLTOALL, (tensor,), name, process_set, as_splits(splits), tuple)

    def reducescatter(
        self,
        tensor: Tensor,
        name: str | None = None,
        compression: type[Compressor] = NoneCompressor,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        timeout: float | None = None,
    ) -> Tensor:
        """Reduces with `Sum` or `Average`, and returns this member's share of the rows.

        Of d rows, each of N members gets `d // N`, and the first `d % N` members get one more.
        """
        details = (op, prescale_factor, postscale_factor)
        return self._run_compressed(
            REDUCESCATTER, [tensor], name, compression, process_set, details, timeout
        )[0]

    def reducescatter_async(
        self,
        tensor: Tensor,
        name: str | None = None,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> int:
        """Starts a `reducescatter`, and returns a handle for `synchronize`."""
        details = (op, prescale_factor, postscale_factor)
        return self._submit(REDUCESCATTER, (tensor,), name, process_set, details, _first)

    def grouped_reducescatter(
        self,
        tensors: Sequence[Tensor],
        name: str | None = None,
        compression: type[Compressor] = NoneCompressor,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        timeout: float | None = None,
    ) -> list[Tensor]:
        """Runs `reducescatter` on several tensors as one operation, and returns the results."""
        details = (op, prescale_factor, postscale_factor)
        return self._run_compressed(
            REDUCESCATTER, tensors, name, compression, process_set, details, timeout
        )

    def grouped_reducescatter_async(
        self,
        tensors: Sequence[Tensor],
        name: str | None = None,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> int:
        """Starts a `grouped_reducescatter`, and returns a handle for `synchronize`."""
        details = (op, prescale_factor, postscale_factor)
        return self._submit(REDUCESCATTER, as_group(tensors), name, process_set, details, tuple)

    def _tensor_or_number(
        self, value: Any, collective: int, details: Any
    ) -> tuple[tuple[Tensor], _ToResult]:
        if not is_number(value):
            return (value,), _first
        return (number_as_tensor(self._adapter, value, collective, details),), _first_as_number

    def _run(
        self,
        collective: int,
        tensors: Sequence[Tensor],
        name: str | None,
        process_set: ProcessSet,
        details: Any,
        timeout: float | None,
    ) -> tuple[Any, ...]:
        """Runs a blocking, out-of-place collective. PyTorch overrides this to support autograd."""
        return _native.run(*self._request(collective, tensors, name, process_set, details), timeout)

    def _submit(
        self,
        collective: int,
        tensors: Sequence[Tensor],
        name: str | None,
        process_set: ProcessSet,
        details: Any,
        to_result: _ToResult,
    ) -> int:
        request = self._request(collective, tensors, name, process_set, details)
        return _native.submit(*request, to_result)

    def _request(
        self,
        collective: int,
        tensors: Sequence[Tensor],
        name: str | None,
        process_set: ProcessSet,
        details: Any,
    ) -> tuple[Any, int, str | None, int, tuple[Tensor, ...], tuple[Tensor, ...] | None, Any]:
        set_id = id_of(process_set)
        inputs = tuple(map(self._adapter.to_input, tensors))
        outputs = make_outputs(self._adapter, collective, inputs, process_set, details)
        return self._framework, collective, name, set_id, inputs, outputs, details

    def _run_compressed(
        self,
        collective: int,
        tensors: Sequence[Tensor],
        name: str | None,
        compression: type[Compressor],
        process_set: ProcessSet,
        details: Reduction,
        timeout: float | None,
    ) -> list[Tensor]:
        packed = [compression.compress(tensor) for tensor in as_group(tensors)]
        inputs = [tensor for tensor, _ in packed]
        outputs = self._run(collective, inputs, name, process_set, details, timeout)
        return [
            compression.decompress(output, context)
            for output, (_, context) in zip(outputs, packed, strict=True)
        ]
