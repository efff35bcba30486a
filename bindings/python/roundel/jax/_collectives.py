"""The collectives. Each takes a pytree as one operation, eagerly or under JAX's transformations."""

import functools
from typing import Any

import jax

from roundel import _codes, _replicas
from roundel._arguments import as_splits, reduction
from roundel._compression import Compressor, NoneCompressor
from roundel._errors import UnsupportedOpError
from roundel._process_sets import ProcessSet, global_process_set
from roundel.jax import _derivatives, _eager
from roundel.jax._call import BY_ROWS, Call
from roundel.jax._order import in_turn
from roundel.jax._primitive import bind
from roundel.jax._trees import arrays_of, is_key, map_together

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
    """Returns postscale_factor * op(prescale_factor * leaf) over all members, for each leaf.

    The default op is Average. Ranks pair their calls by `name`, or in order if there is none.
    """
    how = reduction(average, op, prescale_factor, postscale_factor)
    return _reduce(Call(_codes.ALLREDUCE, name, process_set, timeout, *how), tensor, compression)


def reducescatter(
    tensor: Any,
    name: str | None = None,
    compression: type[Compressor] = NoneCompressor,
    op: int = _codes.Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    timeout: float | None = None,
) -> Any:
    """Returns this member's rows of the Sum or Average of each leaf.

    Of d rows, each of N members gets d // N, and the first d % N get one more.
    """
    if op not in (_codes.Sum, _codes.Average):
        raise UnsupportedOpError(f"reducescatter takes op Sum or Average, not {op!r}")
    how = (op, prescale_factor, postscale_factor)
    call = Call(_codes.REDUCESCATTER, name, process_set, timeout, *how)
    return _reduce(call, tensor, compression)


def allgather(
    tensor: Any,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    timeout: float | None = None,
) -> Any:
    """Joins all members' leaves along the first dimension, which may differ only outside `jit`."""
    return _move(Call(_codes.ALLGATHER, name, process_set, timeout), tensor)


def broadcast(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    timeout: float | None = None,
) -> Any:
    """Returns the root's pytree. `root_rank` is a rank of the job, also within a set."""
    return _move(Call(_codes.BROADCAST, name, process_set, timeout, peer=root_rank), tensor)


def broadcast_parameters(
    params: Any,
    root_rank: int = 0,
    process_set: ProcessSet = global_process_set,
    timeout: float | None = None,
) -> Any:
    """Returns the root's parameters, optimizer state, or any pytree of both."""
    return broadcast(params, root_rank, "parameters", process_set, timeout)


def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    timeout: float | None = None,
) -> Any:
    """Sends the next `splits[m]` rows of one array to member m. Returns what came, in rank order.

    Without `splits`, the parts are equal. With it, the result is the pair of the output and the
    number of rows that came from each member, and the call cannot be traced.
    """
    if not hasattr(tensor, "dtype"):
        raise TypeError(f"alltoall takes one array, not {type(tensor).__name__}")
    call = Call(_codes.ALLTOALL, name, process_set, timeout)
    if splits is None:
        return _move(call, tensor)
    # Under jit this makes a tracer even of a constant, so that the call is refused.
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
    """Is done once rank `dst` has called `recv`. No gradient comes back.

    The two calls pair by `name`, or in order if there is none. No other rank takes part.
    """
    call = Call(_codes.SEND, name, process_set, timeout, peer=dst)
    if arrays := arrays_of(tensor, takes_keys=True):
        bind(call, jax.lax.stop_gradient(arrays))


def recv(
    tensor: Any,
    src: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    timeout: float | None = None,
) -> Any:
    """Returns what rank `src` sends, which has the structure, shapes and dtypes of `tensor`."""
    call = Call(_codes.RECV, name, process_set, timeout, peer=src)
    return map_together(
        lambda arrays: bind(call, jax.lax.stop_gradient(arrays)), tensor, takes_keys=True
    )


def barrier(process_set: ProcessSet = global_process_set, timeout: float | None = None) -> None:
    """Is done once all members have reached it. In a jitted function, that is each time it runs."""
    bind(Call(_codes.BARRIER, None, process_set, timeout), [])


@in_turn
def check_replicas(
    model_or_tensors: Any,
    process_set: ProcessSet = global_process_set,
    timeout: float | None = None,
) -> None:
    """Raises MismatchError on all members, naming the first leaf and the ranks that differ."""
    leaves = {
        jax.tree_util.keystr(path, simple=True, separator="."): (
            jax.random.key_data(leaf) if is_key(leaf) else leaf
        )
        for path, leaf in jax.tree.leaves_with_path(model_or_tensors)
    }
    is_model = hasattr(model_or_tensors, "trainable_weights")
    _replicas.check_replicas(model_or_tensors if is_model else leaves, process_set, timeout)


def _move(call: Call, tree: Any) -> Any:
    needs_rows = call.collective in BY_ROWS
    return map_together(functools.partial(bind, call), tree, needs_rows=needs_rows, takes_keys=True)


def _reduce(call: Call, tree: Any, compression: type[Compressor]) -> Any:
    def reduce(arrays: list[Any]) -> list[Any]:
        packed, contexts = zip(*map(compression.compress, arrays), strict=True)
        return list(map(compression.decompress, bind(call, packed), contexts))

    return map_together(reduce, tree, needs_rows=call.collective in BY_ROWS)
