"""Adds custom calls to a function that XLA compiles. `bindings/tensorflow/xla_targets.cc` has them.

Giving an op an XLA kernel needs TensorFlow's C++ interface. So each call is a small StableHLO
module instead, which TensorFlow's op XlaCallModule takes in. Unlike XlaCustomCallV2, that op
accepts dimensions that become known only when XLA compiles.
"""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from roundel.tensorflow import _stablehlo
from roundel.tensorflow._library import register_xla_targets
from roundel.tensorflow._local_variable import local_variable


@dataclasses.dataclass
class _Chain:
    """The calls in one graph. It holds names, because an op would keep the graph alive."""

    variable: Any  # Holds the token.
    after: tuple[str, ...] = ()  # The ops that the next call must follow.


_chains: weakref.WeakKeyDictionary[Any, _Chain] = weakref.WeakKeyDictionary()
_to_be_ordered: weakref.WeakSet[Any] = weakref.WeakSet()
_tokens: dict[tuple[Any, str], Any] = {}  # By v1 graph, if any, and device.


def is_compiling() -> bool:
    """Whether XLA will compile the graph that is being built."""
    return not tf.executing_eagerly() and (
        tf.__internal__.get_enclosing_xla_context() is not None
        or tf.compat.v1.get_default_graph() in _chains
    )


def custom_call(
    target: str, operands: Sequence[Any], likes: Sequence[Any], **attributes: Any
) -> list[Any]:
    """Returns one result with the shape and dtype of each of `likes`, whose values are not used.

    An attribute is text, a number or a scalar tensor. The calls of a program run in program order,
    whether or not their results are used.
    """
    register_xla_targets()
    config = _Config()
    for name, value in attributes.items():
        config.add(name, value if isinstance(value, str) else config.number(value))
    for role, tensors in (("operand", operands), ("result", likes)):
        for tensor in tensors:
            config.add(role, config.type_of(tensor))
    text, numbers = config.finish()

    # XLA orders calls only by their data. A variable also carries that order through nested
    # functions, branches and loops. The control edge is for graphs of gradients, in which
    # TensorFlow does not order the uses of a variable.
    graph = tf.compat.v1.get_default_graph()
    if graph not in _chains:
        _chains[graph] = _Chain(_token_variable())
    chain = _chains[graph]
    token = _captured(chain.variable.handle, graph)
    with tf.control_dependencies(map(graph.get_operation_by_name, chain.after)):
        previous = tf.raw_ops.ReadVariableOp(resource=token, dtype=tf.int64)
    following, *results = _stablehlo.custom_call(
        target, text, [previous, numbers, *operands], [previous, *likes]
    )
    store = tf.raw_ops.AssignVariableOp(resource=token, value=following)
    chain.after = (store.name,)
    with tf.control_dependencies([store]):
        return [tf.identity(result) for result in results]


def identity_with_gradient(name: str, tensors: Sequence[Any]) -> list[Any]:
    """Returns the tensors through an op whose gradient is registered under `name`.

    `tf.custom_gradient` would keep the graph and its variables alive until the process ends.
    """
    with tf.compat.v1.get_default_graph().gradient_override_map({"IdentityN": name}):
        copies = list(tf.identity_n(tensors))
    tf.__internal__.record_gradient(name, list(tensors), (), copies)  # Tapes ignore the map.
    return copies


def begin_gradient(forward: Any) -> None:
    """Notes that the graph being built has gradients of the compiled graph `forward`.

    TensorFlow may build the gradient of a compiled function outside XLA's context.
    """
    graph = tf.compat.v1.get_default_graph()
    _chains.setdefault(graph, _Chain(_chains[forward].variable))
    while graph.building_function:
        if graph.name.startswith("__backward_") and graph not in _to_be_ordered:
            _to_be_ordered.add(graph)
            graph._add_scope_exit_callback(functools.partial(_order_uses_of_variables, graph))
        graph = graph.outer_graph


def _order_uses_of_variables(graph: Any) -> None:
    """Orders the calls in a function's gradient, also those in its branches and functions.

    TensorFlow has no public way to order the ops that it makes for those two.
    """
    _to_be_ordered.discard(graph)
    ops = graph.get_operations()
    uses = [op for op in ops if any(each.dtype == tf.resource for each in op.inputs)]
    for earlier, later in zip(uses, uses[1:]):
        later._add_control_input(earlier)


def _captured(handle: Any, graph: Any) -> Any:
    """The gradient of a branch or a loop can capture only the tensors of the graph around it."""
    if getattr(graph, "is_control_flow_graph", False):
        handle = _captured(handle, graph.outer_graph)
    return graph.capture(handle) if graph.building_function else handle


def _token_variable() -> Any:
    """XLA can use only the variables on the device that runs the program."""
    with tf.init_scope():
        zero = tf.zeros([], tf.int64)
        key = (None if tf.executing_eagerly() else zero.graph, zero.device)
        if key not in _tokens:
            _tokens[key] = local_variable([], tf.int64, "roundel_token")
        return _tokens[key]


class _Config:
    """Writes the description of a call that `bindings/tensorflow/xla_config.h` defines."""

    def __init__(self) -> None:
        self._words: list[str] = []
        self._numbers: list[Any] = []

    def add(self, key: str, value: str) -> None:
        self._words += [key, value]

    def number(self, value: Any) -> str:
        known = tf.get_static_value(value) if tf.is_tensor(value) else value
        if known is not None:
            return repr(float(known))
        self._numbers.append(tf.cast(tf.reshape(value, []), tf.float64))
        return f"?{len(self._numbers) - 1}"

    def type_of(self, tensor: Any) -> str:
        if tensor.shape.rank is None:
            raise ValueError(
                f"under XLA, a collective must know the number of dimensions of {tensor.name}. "
                "Set it with tf.ensure_shape"
            )
        extents = [
            self.number(tf.shape(tensor, tf.int64)[axis] if extent is None else extent)
            for axis, extent in enumerate(tensor.shape)
        ]
        return " ".join([str(tensor.dtype.as_datatype_enum), *extents])

    def finish(self) -> tuple[str, Any]:
        """Returns the text, and the operand with the numbers that are known only at run time."""
        self.add("numbers", str(len(self._numbers)))
        escaped = (word.replace("\\", "\\\\").replace('"', '\\"') for word in self._words)
        text = " ".join(f'"{word}"' for word in escaped)
        return text, tf.convert_to_tensor(self._numbers, tf.float64)
