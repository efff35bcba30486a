"""The collectives of the Keras modules. They take anything that makes a tensor."""

from typing import Any

from roundel._codes import Average
from roundel._compression import Compressor, NoneCompressor
from roundel._process_sets import ProcessSet, global_process_set
from roundel.keras._flavor import backend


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
    """The default op is Average."""
    return _run(
        backend.binding.allreduce,
        value,
        name=name,
        average=average,
        prescale_factor=prescale_factor,
        postscale_factor=postscale_factor,
        op=op,
        compression=compression,
        process_set=process_set,
        timeout=timeout,
    )


def allgather(
    value: Any,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    timeout: float | None = None,
) -> Any:
    options = {"name": name, "process_set": process_set, "timeout": timeout}
    return _run(backend.binding.allgather, value, **options)


def broadcast(
    value: Any,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    timeout: float | None = None,
) -> Any:
    options = {"name": name, "process_set": process_set, "timeout": timeout}
    return _run(backend.binding.broadcast, value, root_rank=root_rank, **options)


def reducescatter(
    value: Any,
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    timeout: float | None = None,
) -> Any:
    options = {"name": name, "process_set": process_set, "timeout": timeout}
    return _run(backend.binding.reducescatter, value, op=op, **options)


def send(
    value: Any,
    dst: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    timeout: float | None = None,
) -> None:
    options = {"name": name, "process_set": process_set, "timeout": timeout}
    _run(backend.binding.send, value, dst=dst, **options)


def recv(
    value: Any,
    src: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    timeout: float | None = None,
) -> Any:
    """Returns a new tensor with the shape and dtype of `value`."""
    options = {"name": name, "process_set": process_set, "timeout": timeout}
    return _run(backend.recv, value, src=src, **options)


def broadcast_global_variables(root_rank: int) -> Any:
    """Only for Keras 2 on a v1 session. Elsewhere, use `BroadcastGlobalVariablesCallback`."""
    if not hasattr(backend.binding, "broadcast_global_variables"):
        raise RuntimeError(
            "only TensorFlow has global variables; use BroadcastGlobalVariablesCallback"
        )
    return backend.evaluate(backend.binding.broadcast_global_variables(root_rank))
