"""Runs one round of the runtime's reducer, eagerly, as nodes of a graph, or compiled by XLA."""

from __future__ import annotations

import itertools
from typing import Any

import tensorflow as tf

from roundel import _native
from roundel._compat import zip_strict
from roundel._compression import run_compressed, split_compression
from roundel._graph_step import ABSENT, DENSE, SPARSE, StepSettings, gradient_line, name_of
from roundel._policy import ReductionPolicy, Tensors
from roundel._process_sets import id_of
from roundel.tensorflow import _kernels
from roundel.tensorflow._buckets import split_into_buckets
from roundel.tensorflow._call import Call
from roundel.tensorflow._guard import guard_inputs, is_variable
from roundel.tensorflow._launch import collective
from roundel.tensorflow._reductions import is_sparse, reduce_sparse
from roundel.tensorflow._xla import custom_call, is_compiling

_new_eager_round = itertools.count(1).__next__


class Round:
    """Reduces the gradients at `positions`. In eager mode, only some ranks need have each."""

    def __init__(
        self, name: str, policy: ReductionPolicy, sources: Tensors, positions: list[int]
    ) -> None:
        self._name, self._policy, self._sources, self._positions = name, policy, sources, positions
        self._call = Call(id_of(policy.process_set), label=name)
        self._number = float(_new_eager_round() if tf.executing_eagerly() else 0)
        self._dtype, self._compressor = split_compression(policy.compression)
        self._group_of = policy.group_numbers(sources, positions)
        # These three are keyed by position.
        self._outputs: dict[int, Any] = {}
        self._contexts: dict[int, Any] = {}
        self._sparse: dict[int, Any] = {}
        self._ready_ops: list[Any] = []

    def run(self, gradients: Tensors, settings: StepSettings | None) -> list[Any]:
        """Returns the other gradients as they are. With `settings`, it checks the step."""
        own = {i: gradients[i] for i in self._positions}
        with tf.name_scope(f"roundel_{self._name}"):
            if is_compiling():
                return self._run_compiled(list(gradients), settings)
            if tf.executing_eagerly():
                self._hand_over(own)
                wanted = collective("agree", self._call, None, self._number).numpy().tolist()
                for position in (position for position, sparse in wanted if sparse):
                    self._sparse.setdefault(position, _no_slices(self._sources[position]))
                if dense := [position for position, sparse in wanted if not sparse]:
                    self._hand_over({i: _as_dense(own[i], self._sources[i]) for i in dense})
            else:
                # A node for each bucket lets it go while backward still runs, from the last one on.
                for bucket in split_into_buckets(reversed(self._positions), self._sources):
                    self._hand_over({i: own[i] for i in bucket})
            return self._finish(list(gradients), settings)

    def _run_compiled(self, results: list[Any], settings: StepSettings | None) -> list[Any]:
        """One call does the round. XLA fixes each shape, so sparse gradients become dense."""
        op, *factors = self._policy.reduction
        guard, is_loss_scaled, parameter_layout, rates, parameters = guard_inputs(
            self._sources, self._positions, (), settings, op != _native.Adasum
        )

        def reduce(gradients: list[Any]) -> list[Any]:
            reduced = custom_call(
                "roundel_reducer",
                [tf.cast(tf.stack(rates), tf.float32), *gradients, *parameters],
                gradients,
                name=self._name,
                process_set=self._call.process_set_id,
                op=op,
                prescale=factors[0],
                postscale=factors[1],
                guard=guard,
                is_loss_scaled=is_loss_scaled,
                gradients=self._layout(dict.fromkeys(self._positions, DENSE)),
                parameters=parameter_layout,
            )
            return _kernels.differentiable(
                "allreduce", self._call, gradients, reduced, factors, reduce_op=op
            )

        dense = [_as_dense(results[i], self._sources[i]) for i in self._positions]
        # XLA casts, because on a GPU the reducer does not.
        outputs = run_compressed(reduce, dense, self._policy.compression)
        for i, each in zip_strict(self._positions, outputs):
            results[i] = each
        return results

    def _hand_over(self, gradients: dict[int, Any]) -> None:
        dense, sparse = {}, {}
        for position, gradient in gradients.items():
            if is_sparse(gradient) and not self._policy.sparse_as_dense:
                self._sparse[position], sparse[position] = gradient, gradient.values
            elif gradient is not None:
                self._sparse.pop(position, None)
                tensor = tf.convert_to_tensor(gradient)
                dense[position], self._contexts[position] = self._compressor.compress(tensor)
        absent = [position for position, gradient in gradients.items() if gradient is None]
        if dense or absent:
            self._outputs.update(zip_strict(dense, self._ready(DENSE, dense, absent)))
        if sparse:
            self._ready_ops.append(self._ready(SPARSE, sparse, [])[0])

    def _ready(self, form: str, tensors: dict[int, Any], absent: list[int]) -> Any:
        layout = self._layout(dict.fromkeys(tensors, form) | dict.fromkeys(absent, ABSENT))
        op, *factors = self._policy.reduction
        inputs = (factors, self._number, layout, list(tensors.values()))
        return collective("ready", self._call, None, *inputs, reduce_op=op, compression=self._dtype)

    def _finish(self, results: list[Any], settings: StepSettings | None) -> list[Any]:
        reduced = sorted([*self._outputs, *self._sparse])
        # With Adasum, each rank takes a step of its own before the reduction.
        compares = self._policy.op != _native.Adasum
        *check, parameters = guard_inputs(self._sources, reduced, self._sparse, settings, compares)
        inputs = (self._number, *check, list(self._outputs.values()), parameters)
        with tf.control_dependencies(self._ready_ops):
            finished = collective("finish", self._call, None, *inputs)

        positions = sorted(self._sparse)
        slices = [_with_long_indices(self._sparse[i]) for i in positions]
        gathered = reduce_sparse(self._call, slices, self._policy.op)
        for position, result in zip_strict(positions, gathered):
            results[position] = result
        if not tf.executing_eagerly():
            # An update that ran while the check held a variable's tensor would have to copy it.
            with tf.control_dependencies(tf.nest.flatten(finished)[:1]):
                for i, each in enumerate(results):
                    results[i] = each if each is None or i in self._outputs else tf.identity(each)
        for index, position in enumerate(self._outputs):
            context = self._contexts[position]
            results[position] = self._compressor.decompress(finished[index], context)
        return results

    def _layout(self, forms: dict[int, str]) -> str:
        return "".join(
            gradient_line(form, i, len(self._positions), self._name_at(i), self._group_of[i])
            for i, form in forms.items()
        )

    def _name_at(self, position: int) -> str:
        source = self._sources[position]
        return name_of(source if is_variable(source) else None, position)


def _as_dense(gradient: Any, source: Any) -> Any:
    if gradient is None:
        return tf.zeros_like(source)
    dense = tf.convert_to_tensor(gradient)
    dense.set_shape(source.shape)
    return dense


def _no_slices(source: Any) -> Any:
    no_rows = tf.zeros([0, *source.shape[1:]], source.dtype)
    return tf.IndexedSlices(no_rows, tf.zeros([0], tf.int64), tf.constant(list(source.shape)))


def _with_long_indices(slices: Any) -> Any:
    shape = slices.dense_shape
    shape = shape if shape is None else tf.cast(shape, tf.int64)
    return tf.IndexedSlices(slices.values, tf.cast(slices.indices, tf.int64), shape)
