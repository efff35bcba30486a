"""The collectives of the Keras modules. They accept anything that converts to a tensor."""

from __future__ import annotations

from typing import Any

from roundel._compression import Compressor, NoneCompressor
from roundel._native import Average
from roundel._process_sets import ProcessSet, global_process_set
from roundel.keras._loader import backend


def _run(
    collective: Any, value: Any, name: str | None, members: ProcessSet, timeout: Any, **options: Any
) -> Any:
    tensor = backend.to_tensor(value)
    result = collective(tensor, name=name, process_set=members, timeout=timeout, **options)
    return backend.access().evaluate(result)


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
    factors = {"prescale_factor": prescale_factor, "postscale_factor": postscale_factor}
    reduction = {"average": average, "op": op, "compression": compression, **factors}
    return _run(backend.binding.allreduce, value, name, process_set, timeout, **reduction)


def allgather(
    value: Any,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    timeout: float | None = None,
) -> Any:
    """Concatenates all members' values along the first dimension, whose size may differ."""
    return _run(backend.binding.allgather, value, name, process_set, timeout)


def broadcast(
    value: Any,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    timeout: float | None = None,
) -> Any:
    """Returns the value that `root_rank` passed."""
    return _run(backend.binding.broadcast, value, name, process_set, timeout, root_rank=root_rank)


def reducescatter(
    value: Any,
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    timeout: float | None = None,
) -> Any:
    """Reduces with `Sum` or `Average`, and returns this member's share of the rows."""
    return _run(backend.binding.reducescatter, value, name, process_set, timeout, op=op)


def send(
    value: Any,
    dst: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    timeout: float | None = None,
) -> None:
    """Sends `value` to rank `dst`, waiting for its `recv`."""
    _run(backend.binding.send, value, name, process_set, timeout, dst=dst)


def recv(
    value: Any,
    src: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    timeout: float | None = None,
) -> Any:
    """Returns a new tensor from rank `src`, which must send the shape and dtype of `value`."""
    return _run(backend.recv, value, name, process_set, timeout, src=src)


def broadcast_global_variables(root_rank: int) -> Any:
    """Broadcasts a v1 session's variables. Otherwise use `BroadcastGlobalVariablesCallback`."""
    if not hasattr(backend.binding, "broadcast_global_variables"):
        raise RuntimeError(
            "only TensorFlow has global variables; use BroadcastGlobalVariablesCallback"
        )
    op = backend.binding.broadcast_global_variables(root_rank)
    return backend.access().evaluate(op)
