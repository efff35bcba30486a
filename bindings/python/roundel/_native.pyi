"""The extension module: the C API, with tuples for its structs. `roundel.h` documents it."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from numpy.typing import NDArray
from typing_extensions import TypeAlias

from roundel._adapter import Adapter
from roundel._arguments import Reduction

# Address, dtype, shape, strides in bytes, and for a tensor on a GPU, its ordinal. The caller keeps
# the memory alive.
View: TypeAlias = (
    tuple[int, int, tuple[int, ...], tuple[int, ...]]
    | tuple[int, int, tuple[int, ...], tuple[int, ...], int]
)
# An output that the runtime has allocated: a writable buffer, dtype and shape.
Block: TypeAlias = tuple[Any, int, tuple[int, ...]]
Value: TypeAlias = tuple[int, View]
Form: TypeAlias = tuple[int, int]  # A gradient's sparse dimensions, and whether it is an increment.
Ints: TypeAlias = tuple[int, ...]

INVALID_ARGUMENT: int
MISMATCH: int
DEADLOCK: int
TIMEOUT: int
ABORTED: int
PEER_LOST: int
NOT_FINITE: int
GUARD_PERIOD: int
ALLREDUCE: int
ALLGATHER: int
BROADCAST: int
ALLTOALL: int
REDUCESCATTER: int
BARRIER: int
SEND: int
RECV: int
REDUCE: int
GATHER: int
SCATTER: int
Average: int
Sum: int
Adasum: int
Min: int
Max: int
Product: int
FLOAT16: int
BFLOAT16: int
NO_COMPRESSION: int
BIT_AND: int
BIT_OR: int
BIT_XOR: int
UINT8: int
INT64: int
VALUE_INTEGER: int
VALUE_BYTES: int
VALUE_TEXT: int
VALUE_ARRAY: int
DTYPE_NAMES: tuple[str, ...]  # Indexed by dtype.

class Framework: ...
class Reducer: ...
class Guard: ...

class GradientState:
    param: Any
    index: int  # In the runtime's reducer.
    bytes: int
    owner: int  # The number of the optimizer that decides when to reduce it.
    created_in_pass: int  # The last backward pass that made `grad`, and did not add to it.
    is_averaged: bool
    is_compressed: bool
    is_cast_on_cpu: bool  # If so, only a CUDA gradient needs the compressor.
    is_shared: bool  # Backward has added to a tensor of the program's, whose storage others use.
    is_in_bucket: bool  # `grad` is a view that Roundel has made, with its own version counter.
    has_local_part: bool  # Backward has added values that are not yet sent.
    result: Any  # A weak reference to `grad` as its last reduction left it, or None.
    consumed_by: Ints | None  # The optimizers that have stepped on `result`.
    base: Any  # `result` before backward added to it, or None.
    sent: Any  # None except during a round.
    pending: Any  # What `Gradient.receive` needs during a round, or None if that is nothing.
    hook_before: Any  # From `hooks_make`, for `register_hook`.
    hook_after: Any  # Likewise, for `register_post_accumulate_grad_hook`.
    tensor_hooks: Any  # The dict that holds `hook_before`, or None if that must stay attached.
    # Whether the program has changed or replaced `grad` since backward or a round wrote to it.
    def was_modified(self) -> bool: ...
    def holds_result(self) -> bool: ...  # Whether `grad` counts as already reduced.
    def awaits_step(self) -> bool: ...  # Whether no optimizer has stepped on the last reduction.
    def note_result(self, grad: Any, /) -> None: ...

class HookState:
    _current_task: Callable[[], int]
    _hooked_tasks: set[int]  # The autograd tasks whose end is hooked.
    _current_stream: Callable[[int], Any] | None  # None while CUDA is not in use.
    _streams: set[Any]  # Of the CUDA gradients that have arrived.
    _use_count: Callable[[int], int]  # Of the storage at this address.
    _arrived: list[Any]  # The hooks of the gradients that are not yet counted.
    _arrived_bytes: int
    _current_pass: int

_State = TypeVar("_State", bound=GradientState)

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
def check_job() -> None: ...
def join(process_set_id: int, timeout: float | None, /) -> int: ...
def add_process_set(ranks: tuple[int, ...], /) -> int: ...
def remove_process_set(process_set_id: int, /) -> None: ...
def group_create(ranks: tuple[int, ...], name: str, timeout: float | None, /) -> int: ...
def group_destroy(group_id: int, /) -> None: ...
def group_extend_deadline(group_id: int, timeout: float, /) -> None: ...
def switch_timeline(path: str | None, /) -> None: ...
def report() -> str: ...
def machine_id() -> str: ...
def reserve_port() -> int: ...
def address(array: NDArray[Any], /) -> int: ...
def framework(adapter: Adapter[Any], /) -> Framework: ...

# Runs one operation and returns its outputs; an alltoall's second output is the received splits.
# Without `outputs`, an allreduce or broadcast is in place. `details` is (op, prescale, postscale)
# for a reduction, the root or peer, an alltoall's splits, or None. For GPU tensors and no timeout,
# `run` and `wait` return once the current stream waits for the operation.
#
# In place of tensors with a part for each member, `inputs` or `outputs` may hold one tuple of all
# the parts. A reduce has its root after the reduction. A receive from `...` takes any sender, and
# returns that rank in place of its outputs.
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
def wait_on_stream(handle: int, timeout: float | None, /) -> Any: ...
def poll(handle: int, /) -> bool: ...
def fast_path(
    function: Callable[..., Any],
    framework: Framework | None,
    collective: int | None,
    parameters: tuple[str, ...],
    defaults: tuple[Any, ...],
    /,
) -> Callable[..., Any]: ...
def reducer_create(framework: Framework, name: str, /) -> Reducer: ...
def reducer_reset(reducer: Reducer, process_set_id: int, /) -> None: ...
def reducer_add(
    reducer: Reducer, name: str, reduction: Reduction, group: int, compression: int, /
) -> int: ...
def reducer_remove(reducer: Reducer, index: int, /) -> None: ...
def reducer_locate(reducer: Reducer, index: int, /) -> tuple[int, int]: ...  # Bucket, position.
def reducer_ready(reducer: Reducer, indices: Ints, tensors: Any, form: Form, /) -> None: ...

# Keeps the memory of the round's tensors so far, even if the program gives them other memory.
def reducer_keep_memory(reducer: Reducer, /) -> None: ...

# Returns each flag's lowest and highest value, and the (index, form) of each wanted gradient.
def reducer_agree(reducer: Reducer, flags: Ints, /) -> tuple[Ints, Ints, Any]: ...
def reducer_finish(reducer: Reducer, /) -> None: ...
def reducer_cancel(reducer: Reducer, /) -> None: ...

# Whether the lists, one after the other, hold exactly these objects.
def are_identical(lists: Iterable[Iterable[Any]], objects: tuple[Any, ...], /) -> bool: ...

# Returns those with unsent values from backward, and those that the program may have set.
def gradients_end_window(gradients: Iterable[_State], optimizer: int, /) -> list[_State]: ...

# Marks those that can be reduced in place as sent, and appends them to `offered`. Returns their
# indices and tensors, and the gradients that need more work.
# Unless `are_checked`, it leaves out those that may overlap, and returns them last.
def gradients_begin_send(
    gradients: Iterable[_State], offered: list[_State], are_checked: bool, /
) -> tuple[Ints, Any, list[_State], list[_State]]: ...

# Notes the results of those that were reduced in place, and returns the others.
def gradients_end_send(gradients: Iterable[_State], /) -> list[_State]: ...

# Returns those whose `grad` was modified or set to None.
def gradients_modified(gradients: Iterable[_State], /) -> list[_State]: ...
def gradients_consume(gradients: Iterable[GradientState], optimizer: int, /) -> None: ...

# Returns whether that discards a result that no optimizer has stepped on.
def gradients_reset(gradients: Iterable[GradientState], /) -> bool: ...

# After a reset, takes each `hook_before` off until it is needed. PyTorch must not be running it.
def gradients_detach_hooks(gradients: Iterable[GradientState], /) -> None: ...
def hooks_make(hooks: HookState, gradient: GradientState, /) -> None: ...

# Appends the gradients that are now due to `due`, and returns the numbers of their optimizers.
def hooks_count_arrived(hooks: HookState, due: list[Any], /) -> Ints: ...

# `reducer_end_step` and `guard_check` return a warning, if there is one.
def reducer_end_step(reducer: Reducer, step: int, is_loss_scaled: bool, /) -> str | None: ...
def guard_create(framework: Framework, /) -> Guard: ...
def guard_steps(guard: Guard, /) -> int: ...
def guard_select(guard: Guard, names: tuple[str, ...], parameters: tuple[Any, ...], /) -> None: ...
def guard_check(
    guard: Guard, process_set_id: int, learning_rates: tuple[float, ...], is_before_update: bool, /
) -> str | None: ...
def assign_buckets(sizes: Ints, /) -> Ints: ...
def store_set(key: str, value: Value, /) -> None: ...
def store_get(key: str, timeout: float | None, /) -> tuple[int, Block]: ...
def store_delete(key: str, /) -> bool: ...
def store_add(key: str, delta: Value, /) -> tuple[int, Block]: ...
def store_compare_set(key: str, expected: Value | None, value: Value, /) -> bool: ...
