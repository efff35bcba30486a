"""The collectives. Each treats a pytree as one operation, eagerly or under a transformation."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax

from roundel import _native, _replicas
from roundel._arguments import as_splits, reduction
from roundel._compression import Compressor, NoneCompressor, run_compressed
from roundel._errors import UnsupportedOpError
from roundel._process_sets import ProcessSet, global_process_set
from roundel.jax import _derivatives, _eager
from roundel.jax._call import ROW_WISE, Call
from roundel.jax._order import in_program_order
from roundel.jax._primitive import bind
from roundel.jax._trees import arrays_of, is_key, map_as_group

_derivatives.register()


def allreduce(
    tensor: Any,
    average: bool | None = None,
    name: str | None = None,
    compression: type[Compressor] = NoneCompressor,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    timeout: float | None = None,
) -> Any:
    """Returns `postscale_factor * op(prescale_factor * leaf)` over all members, for each leaf.

    The default `op` is `Average`.
    """
    details = reduction(average, op, prescale_factor, postscale_factor)
    call = Call(_native.ALLREDUCE, name, process_set, timeout, *details)
    return _reduce(call, tensor, compression)


def reducescatter(
    tensor: Any,
    name: str | None = None,
    compression: type[Compressor] = NoneCompressor,
    op: int = _native.Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    timeout: float | None = None,
) -> Any:
    """Reduces each leaf with `Sum` or `Average`, and returns this member's share of the rows.

    Of d rows, each of N members gets `d // N`, and the first `d % N` members get one more.
    """
    if op not in (_native.Sum, _native.Average):
        raise UnsupportedOpError(f"reducescatter takes op Sum or Average, not {op!r}")
    details = (op, prescale_factor, postscale_factor)
    call = Call(_native.REDUCESCATTER, name, process_set, timeout, *details)
    return _reduce(call, tensor, compression)


def allgather(
    tensor: Any,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    timeout: float | None = None,
) -> Any:
    """Concatenates all members' leaves by rows. Row counts may differ only if it is not traced."""
    return _transfer(Call(_native.ALLGATHER, name, process_set, timeout), tensor)


def broadcast(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    timeout: float | None = None,
) -> Any:
    """Returns the pytree that `root_rank` passed."""
    return _transfer(Call(_native.BROADCAST, name, process_set, timeout, peer=root_rank), tensor)


def broadcast_parameters(
    params: Any,
    root_rank: int = 0,
    process_set: ProcessSet = global_process_set,
    timeout: float | None = None,
) -> Any:
    """Returns the root's parameters, optimizer state, or any pytree that holds both."""
    return broadcast(params, root_rank, "parameters", process_set, timeout)


def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    timeout: float | None = None,
) -> Any:
    """Sends `splits[m]` consecutive rows of one array to member m, or equal parts by default.

    Returns:
        The received rows in rank order. With `splits`, a pair of those rows and the number of rows
        from each member. A call with `splits` cannot be traced.
    """
    if not hasattr(tensor, "dtype"):
        raise TypeError(f"alltoall takes one array, not {type(tensor).__name__}")
    call = Call(_native.ALLTOALL, name, process_set, timeout)
    if splits is None:
        return _transfer(call, tensor)
    # Under jit, device_put turns even a constant into a tracer, so the check below catches it.
    array = jax.device_put(tensor)
    if isinstance(array, jax.core.Tracer):
        raise TypeError("alltoall with splits cannot be traced, since they decide its shape")
    return tuple(_eager.run(call, [array], as_splits(splits)))


def send(
    tensor: Any,
    dst: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    timeout: float | None = None,
) -> None:
    """Sends a pytree to rank `dst`, waiting for its `recv`. No gradient flows back."""
    call = Call(_native.SEND, name, process_set, timeout, peer=dst)
    if arrays := arrays_of(tensor, takes_keys=True):
        bind(call, jax.lax.stop_gradient(arrays))


def recv(
    tensor: Any,
    src: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    timeout: float | None = None,
) -> Any:
    """Returns the pytree from rank `src`, with the structure, shapes and dtypes of `tensor`."""
    call = Call(_native.RECV, name, process_set, timeout, peer=src)
    return map_as_group(
        lambda arrays: bind(call, jax.lax.stop_gradient(arrays)), tensor, takes_keys=True
    )


def barrier(process_set: ProcessSet = global_process_set, timeout: float | None = None) -> None:
    """Completes once all members have reached it. Under `jit`, it waits on every run."""
    bind(Call(_native.BARRIER, None, process_set, timeout), [])


@in_program_order
def check_replicas(
    model_or_tensors: Any,
    process_set: ProcessSet = global_process_set,
    timeout: float | None = None,
) -> None:
    """Raises `MismatchError` on all members if any leaf differs, naming the leaf and the ranks."""
    leaves = {
        jax.tree_util.keystr(path, simple=True, separator="."): (
            jax.random.key_data(leaf) if is_key(leaf) else leaf
        )
        for path, leaf in jax.tree.leaves_with_path(model_or_tensors)
    }
    is_model = hasattr(model_or_tensors, "trainable_weights")
    _replicas.check_replicas(model_or_tensors if is_model else leaves, process_set, timeout)


def _transfer(call: Call, tree: Any) -> Any:
    needs_rows = call.collective in ROW_WISE
    return map_as_group(partial(bind, call), tree, needs_rows=needs_rows, takes_keys=True)


def _reduce(call: Call, tree: Any, compression: type[Compressor]) -> Any:
    reduce = partial(run_compressed, partial(bind, call), compression=compression)
    return map_as_group(reduce, tree, needs_rows=call.collective in ROW_WISE)
