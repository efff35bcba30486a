"""The collectives, with Horovod's signatures, written once for every framework."""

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
from roundel._codes import (
    ALLGATHER,
    ALLREDUCE,
    ALLTOALL,
    BROADCAST,
    REDUCESCATTER,
    Average,
)
from roundel._compression import Compressor, NoneCompressor
from roundel._process_sets import ProcessSet, global_process_set, id_of
from roundel._shortcuts import with_shortcut

_Present: TypeAlias = Callable[[tuple[Any, ...]], Any]
"""Makes what the user gets out of an operation's outputs."""

_first: _Present = operator.itemgetter(0)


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
            setattr(self, method.__name__, with_shortcut(method, self._framework, collective))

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
        """Returns postscale_factor * op(prescale_factor * tensor) over all members.

        The default op is Average. Ranks pair their calls by `name`, or in order if there is none.
        """
        details = reduction(average, op, prescale_factor, postscale_factor)
        tensor, context = compression.compress(tensor)
        inputs, present = self._tensor_or_number(tensor, ALLREDUCE, details)
        result = present(self._run(ALLREDUCE, inputs, name, process_set, details, timeout))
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
        """`allreduce` that overwrites and returns `tensor`."""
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
        inputs, present = self._tensor_or_number(tensor, ALLREDUCE, details)
        return self._submit(ALLREDUCE, inputs, name, process_set, details, present)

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
        """Starts an `allreduce_`, and returns a handle for `synchronize`."""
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
        """`allreduce` of several tensors as one operation."""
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
        """`grouped_allreduce` that overwrites and returns `tensors`."""
        details = reduction(average, op, prescale_factor, postscale_factor)
        return _native.run(
            self._framework,
            ALLREDUCE,
            name,
            id_of(process_set),
            as_group(tensors),
            None,
            details,
            timeout,
        )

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
        """Starts a `grouped_allreduce_`, and returns a handle for `synchronize`."""
        details = reduction(average, op, prescale_factor, postscale_factor)
        return _native.submit(
            self._framework,
            ALLREDUCE,
            name,
            id_of(process_set),
            as_group(tensors),
            None,
            details,
            tuple,
        )

    def allgather(
        self,
        tensor: Tensor,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
        timeout: float | None = None,
    ) -> Any:
        """Returns all members' tensors joined along the first dimension, which may differ."""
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
        """`allgather` of several tensors as one operation."""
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
        """Returns the root's tensor. `root_rank` is a rank of the job, also within a set."""
        inputs, present = self._tensor_or_number(tensor, BROADCAST, root_rank)
        return present(self._run(BROADCAST, inputs, name, process_set, root_rank, timeout))

    def broadcast_(
        self,
        tensor: Tensor,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
        timeout: float | None = None,
    ) -> Any:
        """`broadcast` that overwrites and returns `tensor`."""
        return _native.run(
            self._framework,
            BROADCAST,
            name,
            id_of(process_set),
            (tensor,),
            None,
            root_rank,
            timeout,
        )[0]

    def broadcast_async(
        self,
        tensor: Tensor | complex,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Starts a `broadcast`, and returns a handle for `synchronize`."""
        inputs, present = self._tensor_or_number(tensor, BROADCAST, root_rank)
        return self._submit(BROADCAST, inputs, name, process_set, root_rank, present)

    def broadcast_async_(
        self,
        tensor: Tensor,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Starts a `broadcast_`, and returns a handle for `synchronize`."""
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
        """Sends the next `splits[m]` rows to member m, and returns what came, in rank order.

        Without `splits`, the parts are equal. With it, the result is the pair of the output and
        the number of rows that came from each member.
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
        """Starts an `alltoall`, and returns a handle for `synchronize`, which gives the pair."""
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
        """Returns this member's rows of the Sum or Average.

        Of d rows, each of N members gets d // N, and the first d % N get one more.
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
        """`reducescatter` of several tensors as one operation."""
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
    ) -> tuple[tuple[Tensor], _Present]:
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
        """Runs a blocking, out-of-place form. A framework with gradients overrides it."""
        return _native.run(*self._request(collective, tensors, name, process_set, details), timeout)

    def _submit(
        self,
        collective: int,
        tensors: Sequence[Tensor],
        name: str | None,
        process_set: ProcessSet,
        details: Any,
        present: _Present,
    ) -> int:
        request = self._request(collective, tensors, name, process_set, details)
        return _native.submit(*request, present)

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
