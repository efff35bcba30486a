"""The extension module: the C API, with tuples for its structs. `roundel.h` documents it."""

from collections.abc import Callable
from typing import Any, TypeAlias

from roundel._adapter import Adapter

# Address, dtype, shape, strides in bytes, and for a tensor on a GPU, its ordinal. The caller keeps
# the memory alive.
View: TypeAlias = (
    tuple[int, int, tuple[int, ...], tuple[int, ...]]
    | tuple[int, int, tuple[int, ...], tuple[int, ...], int]
)
# An output that the runtime has allocated: a writable buffer, dtype and shape.
Block: TypeAlias = tuple[Any, int, tuple[int, ...]]
Value: TypeAlias = tuple[int, View]

INVALID_ARGUMENT: int
MISMATCH: int
DEADLOCK: int
TIMEOUT: int
ABORTED: int
PEER_LOST: int
ALLREDUCE: int
ALLGATHER: int
BROADCAST: int
ALLTOALL: int
REDUCESCATTER: int
BARRIER: int
SEND: int
RECV: int
Average: int
Sum: int
Adasum: int
Min: int
Max: int
Product: int
UINT8: int
INT64: int
VALUE_INTEGER: int
VALUE_BYTES: int
VALUE_TEXT: int
VALUE_ARRAY: int
DTYPE_NAMES: tuple[str, ...]  # Indexed by dtype.

class Framework: ...

def version() -> str: ...
def mpi_built() -> bool: ...
def nccl_built() -> int: ...
def init(
    process_sets: tuple[tuple[int, ...], ...], members: tuple[int, ...], main_thread: int, /
) -> None: ...
def shutdown(retire: bool, /) -> None: ...
def is_initialized() -> bool: ...
def info() -> tuple[int, int, int, int, int, int, bool, bool, bool]: ...
def abort(reason: str, /) -> None: ...
def reset(timeout: float | None, /) -> bool: ...
def join(process_set_id: int, timeout: float | None, /) -> int: ...
def add_process_set(ranks: tuple[int, ...], /) -> int: ...
def remove_process_set(process_set_id: int, /) -> None: ...
def switch_timeline(path: str | None, /) -> None: ...
def report() -> str: ...
def machine_id() -> str: ...
def reserve_port() -> int: ...
def address(buffer: object, /) -> int: ...
def framework(adapter: Adapter[Any], /) -> Framework: ...

# Runs one operation and returns its outputs; an alltoall's second output is the received splits.
# Without `outputs`, an allreduce or broadcast is in place. `details` is (op, prescale, postscale)
# for a reduction, the root or peer, an alltoall's splits, or None. For GPU tensors and no timeout,
# `run` and `wait` return once the current stream waits for the operation.
def run(
    framework: Framework,
    collective: int,
    name: str | None,
    process_set_id: int,
    inputs: tuple[Any, ...],
    outputs: tuple[Any, ...] | None,
    details: Any,
    timeout: float | None,
    /,
) -> tuple[Any, ...]: ...

# Starts an operation and keeps its tensors alive until `wait`. That returns `make_result(outputs)`,
# or the first output if `make_result` is None. A second `wait` for the handle returns None.
def submit(
    framework: Framework,
    collective: int,
    name: str | None,
    process_set_id: int,
    inputs: tuple[Any, ...],
    outputs: tuple[Any, ...] | None,
    details: Any,
    make_result: Callable[[tuple[Any, ...]], Any] | None,
    /,
) -> int: ...
def wait(handle: int, timeout: float | None, /) -> Any: ...
def poll(handle: int, /) -> bool: ...
def fast_path(
    function: Callable[..., Any],
    framework: Framework | None,
    collective: int | None,
    parameters: tuple[str, ...],
    defaults: tuple[Any, ...],
    /,
) -> Callable[..., Any]: ...
def store_set(key: str, value: Value, /) -> None: ...
def store_get(key: str, timeout: float | None, /) -> tuple[int, Block]: ...
def store_delete(key: str, /) -> bool: ...
def store_add(key: str, delta: Value, /) -> tuple[int, Block]: ...
def store_compare_set(key: str, expected: Value | None, value: Value, /) -> bool: ...
