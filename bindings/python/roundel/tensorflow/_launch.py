"""Runs a kernel eagerly or adds it to a graph, with a name and order that match across ranks."""

from __future__ import annotations

import re
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any, Optional

import tensorflow as tf
from typing_extensions import TypeAlias

from roundel.tensorflow import _compiled
from roundel.tensorflow._call import Call
from roundel.tensorflow._library import is_tested, kernels, no_autograph, raise_interrupt
from roundel.tensorflow._xla import is_compiling

_MatchKey: TypeAlias = tuple[str, int, Optional[int], str]  # Kind, process set, peer and name.


class _GraphState:
    """The collectives in one graph. It holds op names, because an op would keep the graph alive."""

    def __init__(self) -> None:
        self.uses: Counter[_MatchKey] = Counter()
        self.latest: dict[_MatchKey, str] = {}
        self.fence: list[str] = []
        self.since_fence: list[str] = []


_graph_states: weakref.WeakKeyDictionary[Any, _GraphState] = weakref.WeakKeyDictionary()


def collective(kind: str, call: Call, first: Any, *inputs: Any, **attributes: Any) -> Any:
    """Runs or adds one collective. An unnamed node is named after `first`, its first tensor."""
    key = call.key
    attributes |= {"process_set": call.process_set_id}
    inputs = (call.seconds, *inputs)
    if tf.executing_eagerly():
        key = key or call.label or ""
        return _run(kind, key, *inputs, blocking=True, named_after_node=False, **attributes)

    node = f"Roundel{kind.title()}_" + re.sub(
        "[^A-Za-z0-9_.-]", "_", key or call.label or first.name
    )
    if call.ignore_name_scope:
        key = key or node
    graph, state = _current_graph()
    match_key = (kind, call.process_set_id, attributes.get("peer"), key)
    # A send and its receive have no node name in common, so unnamed ones match in program order.
    by_order = not key and "peer" in attributes
    if by_order and not graph.building_function:
        raise ValueError(f"in a v1 graph, whose ops have no order, {kind} needs a name")
    after = [*state.fence]
    # A name can be in flight only once. A function runs all its ops, so repeats can be chained. A
    # v1 session may run any subset, so there each repeat gets a suffix.
    if key and graph.building_function and match_key in state.latest:
        after.append(state.latest[match_key])
    elif key and state.uses[match_key]:
        key += f"_{state.uses[match_key]}"

    attributes |= {"blocking": not is_tested, "named_after_node": not by_order, "name": node}
    with tf.control_dependencies(map(graph.get_operation_by_name, after)):
        outputs = _run(kind, key, *inputs, **attributes)
    op = outputs if isinstance(outputs, tf.Operation) else tf.nest.flatten(outputs)[0].op
    state.uses[match_key] += 1
    state.latest[match_key] = op.name
    state.since_fence.append(op.name)
    # Exempt the op from program order: ranks may order collectives differently, and they overlap.
    # Checks stay in order, because one in a nested function may use the same guard.
    manager = getattr(graph, "experimental_acd_manager", None)
    if is_tested and manager and not by_order and kind != "finish":
        manager.run_independently(op)
    return outputs


def fence(kind: str, call: Call) -> Any:
    """Runs a barrier or join. In a function, no collective is reordered across it."""
    if is_compiling():
        return _compiled.join(call) if kind == "join" else _compiled.without_result(kind, call, [])
    inputs: Sequence[Any] = [call.seconds]
    attributes = {
        "process_set": call.process_set_id,
        "blocking": tf.executing_eagerly() or not is_tested,
    }
    if kind == "barrier":
        inputs = ["", *inputs]
        attributes["named_after_node"] = False
    if tf.executing_eagerly():
        return _run(kind, *inputs, **attributes)

    graph, state = _current_graph()
    if not graph.building_function:
        return _run(kind, *inputs, **attributes)
    with tf.control_dependencies(map(graph.get_operation_by_name, state.since_fence)):
        result = _run(kind, *inputs, **attributes)
    state.fence, state.since_fence = [getattr(result, "op", result).name], []
    return result


@no_autograph
def job_info(process_set_id: int, name: str | None = None) -> Any:
    """Returns the tensors rank, local_rank, local_size, size and included, read at run time."""
    if is_compiling():
        return _compiled.job_info(process_set_id)
    return _run("place", process_set=process_set_id, name=name)


def guard_part(guard_number: int) -> Any:
    """Returns a tensor that tells which part of the parameters a guard compares next."""
    return _run("guard_part", float(guard_number), process_set=0)


def _run(kind: str, *inputs: Any, **attributes: Any) -> Any:
    try:
        with tf.device("/CPU:0"):
            return getattr(kernels, f"roundel_{kind}")(*inputs, **attributes)
    except tf.errors.CancelledError:
        raise_interrupt()
        raise


def _current_graph() -> tuple[Any, _GraphState]:
    graph = tf.compat.v1.get_default_graph()
    return graph, _graph_states.setdefault(graph, _GraphState())
