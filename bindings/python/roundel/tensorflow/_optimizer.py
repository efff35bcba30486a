"""Wraps a v1 optimizer so that it reduces across ranks."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from roundel._compat import zip_strict
from roundel._compression import Compressor, NoneCompressor
from roundel._native import Adasum, Average
from roundel._policy import Groups, ReductionPolicy
from roundel._process_sets import ProcessSet, global_process_set
from roundel.tensorflow._accumulator import GradientAccumulator
from roundel.tensorflow._library import no_autograph
from roundel.tensorflow._local_variable import local_variable
from roundel.tensorflow._reducer import Reducer
from roundel.tensorflow._updater import cond_op


class _Wrapper(tf.compat.v1.train.Optimizer):
    def __init__(
        self, optimizer: Any, name: str | None, use_locking: bool, policy: ReductionPolicy
    ) -> None:
        super().__init__(use_locking, name or f"Distributed{type(optimizer).__name__}")
        self._optimizer = optimizer
        self._policy = policy
        self._reducer = Reducer(policy)
        self._accumulator = GradientAccumulator(policy)

    def register_local_var(self, var: Any) -> None:
        """Excludes the variable's gradient from the reduction."""
        self._policy.local_variables.append(var)

    def get_slot(self, var: Any, name: str) -> Any:
        return self._optimizer.get_slot(var, name)

    def get_slot_names(self) -> Any:
        return self._optimizer.get_slot_names()

    def variables(self) -> Any:
        return self._optimizer.variables()


class _GradientReducingOptimizer(_Wrapper):
    _is_last: Any = None

    @no_autograph
    def compute_gradients(self, *arguments: Any, **options: Any) -> list[tuple[Any, Any]]:
        pairs = self._optimizer.compute_gradients(*arguments, **options)
        gradients, variables = [g for g, _ in pairs], [v for _, v in pairs]
        if self._policy.passes == 1:
            return list(zip_strict(self._reducer.reduce(gradients, variables), variables))

        self._is_last, sums = self._accumulator.add(gradients, variables)

        def without_none(gradients: list[Any]) -> list[Any]:
            return [gradient for gradient in gradients if gradient is not None]

        selected = tf.cond(
            self._is_last,
            lambda: without_none(self._reducer.reduce(sums, variables)),
            lambda: without_none(sums),
        )
        results = iter(tf.nest.flatten(selected))
        return [(s if s is None else next(results), v) for s, v in zip_strict(sums, variables)]

    @no_autograph
    def apply_gradients(
        self, grads_and_vars: Iterable[Any], global_step: Any = None, name: str | None = None
    ) -> Any:
        pairs = list(grads_and_vars)
        if self._is_last is None:
            return self._optimizer.apply_gradients(pairs, global_step, name)
        return cond_op(
            self._is_last,
            lambda: self._optimizer.apply_gradients(pairs, global_step, name),
            lambda: None if global_step is None else global_step.assign_add(1),
        )


class _AdasumOptimizer(_Wrapper):
    """Steps locally, then combines all ranks' updates since the last reduction with Adasum."""

    def compute_gradients(self, *arguments: Any, **options: Any) -> Any:
        return self._optimizer.compute_gradients(*arguments, **options)

    @no_autograph
    def apply_gradients(
        self, grads_and_vars: Iterable[Any], global_step: Any = None, name: str | None = None
    ) -> Any:
        pairs = list(grads_and_vars)
        variables = [variable for gradient, variable in pairs if gradient is not None]
        starts = [tf.raw_ops.DeepCopy(x=variable) for variable in variables]
        is_last = tf.constant(True)
        if self._policy.passes > 1:
            before = self._accumulator.count(variables)
            is_last = tf.equal(before, self._policy.passes - 1)
            starts = [_value_at_window_start(start, before) for start in starts]
        with tf.control_dependencies(starts):
            update = self._optimizer.apply_gradients(pairs, global_step, name)

        def combine() -> Any:
            changes = [v.read_value() - start for v, start in zip_strict(variables, starts)]
            combined = zip_strict(variables, starts, self._reducer.reduce(changes, variables))
            return tf.group([v.assign(start + change) for v, start, change in combined])

        with tf.control_dependencies([] if tf.executing_eagerly() else [update]):
            return cond_op(tf.identity(is_last), combine, lambda: None)


def _value_at_window_start(value: Any, passes_before: Any) -> Any:
    kept = local_variable(value.shape, value.dtype, "window_start")
    return tf.convert_to_tensor(kept.assign(tf.where(tf.equal(passes_before, 0), value, kept)))


def DistributedOptimizer(  # noqa: N802 - Horovod's name.
    optimizer: Any,
    name: str | None = None,
    use_locking: bool = False,
    device_dense: str = "",
    device_sparse: str = "",
    compression: type[Compressor] = NoneCompressor,
    sparse_as_dense: bool = False,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Groups = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """Wraps a v1 optimizer, whose `compute_gradients` then reduces, or a Keras optimizer."""
    policy = ReductionPolicy.from_arguments(locals())
    if op == Adasum:
        policy.scale_local_gradients = False
    if not isinstance(optimizer, tf.compat.v1.train.Optimizer):
        from roundel.keras._optimizer import distributed_copy  # Late: it imports this package.

        return distributed_copy(optimizer, policy)
    if policy.passes > 1 and tf.executing_eagerly():
        raise ValueError("in eager mode, backward_passes_per_step needs a Keras optimizer")
    wrapper = _AdasumOptimizer if op == Adasum else _GradientReducingOptimizer
    return wrapper(optimizer, name, use_locking, policy)
