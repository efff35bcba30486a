"""The collectives of the Keras modules. They accept anything that converts to a tensor."""

from typing import Any

from roundel._compression import Compressor, NoneCompressor
from roundel._native import Average
from roundel._process_sets import ProcessSet, global_process_set
from roundel.keras._loader import backend


def _run(collective: Any, value: Any, **options: Any) -> Any:
    return backend.evaluate(collective(backend.to_tensor(value), **options))


def allreduce(
    value: Any,
    name: str | None = None,
    average: bool | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: int | None = None,
    compression: type[Compressor] = NoneCompressor,
    process_set: ProcessSet = global_process_set,
    timeout: float | None = None,
) -> Any:
    """Returns `postscale_factor * op(prescale_factor * value)`. The default `op` is `Average`."""
    options = {"name": name, "process_set": process_set, "timeout": timeout}
    factors = {"prescale_factor": prescale_factor, "postscale_factor": postscale_factor}
    reduction = {"average": average, "op": op, "compression": compression, **factors}
    return _run(backend.binding.allreduce, value, **reduction, **options)


def allgather(
    value: Any,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    timeout: float | None = None,
) -> Any:
    """Concatenates all members' values along the first dimension, whose size may differ."""
    options = {"name": name, "process_set": process_set, "timeout": timeout}
    return _run(backend.binding.allgather, value, **options)


def broadcast(
    value: Any,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    timeout: float | None = None,
) -> Any:
    """Returns the value that `root_rank` passed."""
    options = {"name": name, "process_set": process_set, "timeout": timeout}
    return _run(backend.binding.broadcast, value, root_rank=root_rank, **options)


def reducescatter(
    value: Any,
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    timeout: float | None = None,
) -> Any:
    """Reduces with `Sum` or `Average`, and returns this member's share of the rows."""
    options = {"name": name, "process_set": process_set, "timeout": timeout}
    return _run(backend.binding.reducescatter, value, op=op, **options)


def send(
    value: Any,
    dst: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    timeout: float | None = None,
) -> None:
    """Sends `value` to rank `dst`, waiting for its `recv`."""
    options = {"name": name, "process_set": process_set, "timeout": timeout}
    _run(backend.binding.send, value, dst=dst, **options)


def recv(
    value: Any,
    src: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    timeout: float | None = None,
) -> Any:
    """Returns a new tensor from rank `src`, which must send the shape and dtype of `value`."""
    options = {"name": name, "process_set": process_set, "timeout": timeout}
    return _run(backend.recv, value, src=src, **options)


def broadcast_global_variables(root_rank: int) -> Any:
    """Broadcasts a v1 session's variables. Otherwise use `BroadcastGlobalVariablesCallback`."""
    if not hasattr(backend.binding, "broadcast_global_variables"):
        raise RuntimeError(
            "only TensorFlow has global variables; use BroadcastGlobalVariablesCallback"
        )
    return backend.evaluate(backend.binding.broadcast_global_variables(root_rank))
