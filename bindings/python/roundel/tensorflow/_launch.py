"""Runs a kernel eagerly or adds it to a graph, with the name and order that pair it among ranks."""

import re
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import tensorflow as tf

from roundel.tensorflow._library import is_tested, kernels, raise_interrupt, untraced

_NO_TIMEOUT = -1.0


class Call(NamedTuple):
    """What every collective is told."""

    process_set_id: int
    name: str | None = None
    ignore_name_scope: bool = False
    timeout: float | None = None
    label: str | None = None
    """In place of a name. A graph qualifies it by the scope, so it need not be unique."""


_Pairing: TypeAlias = tuple[str, int, int | None, str]
"""Kind, process set, the other rank of a send or receive, and name."""


class _History:
    """The collectives in one graph, by name, since an op would keep its graph alive."""

    def __init__(self) -> None:
        self.uses: Counter[_Pairing] = Counter()
        self.latest: dict[_Pairing, str] = {}
        self.fence: list[str] = []
        self.since_fence: list[str] = []


_histories: weakref.WeakKeyDictionary[Any, _History] = weakref.WeakKeyDictionary()


def collective(kind: str, call: Call, first: Any, *inputs: Any, **attributes: Any) -> Any:
    """`first` is the first of its tensors, after which a node without a name is called."""
    key = _checked_name(call.name)
    if call.ignore_name_scope:
        key = key.rpartition("/")[2]
    attributes |= {"process_set": call.process_set_id}
    inputs = (_seconds(call.timeout), *inputs)
    if tf.executing_eagerly():
        key = key or call.label or ""
        return _run(kind, key, *inputs, blocking=True, named_after_node=False, **attributes)

    node = f"Roundel{kind.title()}_" + re.sub(
        "[^A-Za-z0-9_.-]", "_", key or call.label or first.name
    )
    if call.ignore_name_scope:
        key = key or node
    graph, history = _current_graph()
    pairing = (kind, call.process_set_id, attributes.get("peer"), key)
    # A send and its receive have no node in common, so without a name they keep program order.
    by_order = not key and "peer" in attributes
    if by_order and not graph.building_function:
        raise ValueError(f"in a v1 graph, whose ops have no order, {kind} needs a name")
    after = [*history.fence]
    # A name can be in flight only once. A function runs all its ops, so they can take turns.
    if key and graph.building_function and pairing in history.latest:
        after.append(history.latest[pairing])
    elif key and history.uses[pairing]:
        key += f"_{history.uses[pairing]}"

    attributes |= {"blocking": not is_tested, "named_after_node": not by_order, "name": node}
    with tf.control_dependencies(map(graph.get_operation_by_name, after)):
        outputs = _run(kind, key, *inputs, **attributes)
    op = outputs if isinstance(outputs, tf.Operation) else tf.nest.flatten(outputs)[0].op
    history.uses[pairing] += 1
    history.latest[pairing] = op.name
    history.since_fence.append(op.name)
    # Ranks may write collectives in different orders, and they overlap with each other.
    manager = getattr(graph, "experimental_acd_manager", None)
    if is_tested and manager and not by_order:
        manager.run_independently(op)
    return outputs


def fence(kind: str, process_set_id: int, timeout: float | None) -> Any:
    """A barrier or a join. In a function it comes between the collectives before and after it."""
    inputs: Sequence[Any] = [_seconds(timeout)]
    attributes = {
        "process_set": process_set_id,
        "blocking": tf.executing_eagerly() or not is_tested,
    }
    if kind == "barrier":
        inputs = ["", *inputs]
        attributes["named_after_node"] = False
    if tf.executing_eagerly():
        return _run(kind, *inputs, **attributes)

    graph, history = _current_graph()
    if not graph.building_function:
        return _run(kind, *inputs, **attributes)
    with tf.control_dependencies(map(graph.get_operation_by_name, history.since_fence)):
        result = _run(kind, *inputs, **attributes)
    history.fence, history.since_fence = [getattr(result, "op", result).name], []
    return result


@untraced
def place(process_set_id: int, name: str | None = None) -> Any:
    """Has the fields rank, local_rank, local_size, size and included, read when it runs."""
    if not tf.executing_eagerly():
        _current_graph()
    return _run("place", process_set=process_set_id, name=name)


def _run(kind: str, *inputs: Any, **attributes: Any) -> Any:
    try:
        with tf.device("/CPU:0"):
            return getattr(kernels, f"roundel_{kind}")(*inputs, **attributes)
    except tf.errors.CancelledError:
        raise_interrupt()
        raise


def _current_graph() -> tuple[Any, _History]:
    if tf.__internal__.get_enclosing_xla_context() is not None:
        raise ValueError(
            "XLA cannot compile Roundel's ops. Pass jit_compile=False to tf.function or "
            "Model.compile, or compile only a function that has no collectives in it"
        )
    graph = tf.compat.v1.get_default_graph()
    return graph, _histories.setdefault(graph, _History())


def _checked_name(name: object) -> str:
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name must be a str, not {name!r}")
    if name and "\0" in name:
        raise ValueError(f"name {name!r} has a null character")
    return name or ""


def _seconds(timeout: Any) -> Any:
    if timeout is None:
        return _NO_TIMEOUT
    if tf.is_tensor(timeout):
        return tf.cast(timeout, tf.float64)
    if not timeout >= 0:
        raise ValueError(f"timeout is {timeout}; it must be a number of seconds, 0 or more")
    return float(timeout)
