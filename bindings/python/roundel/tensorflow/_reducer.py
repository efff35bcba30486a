"""Reduces the gradients of a tape or an optimizer."""

import itertools
import weakref
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from roundel import _native
from roundel._arguments import Reduction
from roundel._guards import StepSettings
from roundel._policy import ReductionPolicy, Tensors
from roundel._process_sets import id_of
from roundel.tensorflow import _kernels
from roundel.tensorflow._buckets import split_into_buckets
from roundel.tensorflow._guard import check_step, is_variable
from roundel.tensorflow._launch import Call, job_info
from roundel.tensorflow._reductions import divide, is_sparse, reduce_mixed

_ABSENT, _SPARSE, _DENSE = range(3)
_UNKNOWN = StepSettings()


class _ReducedGradient(NamedTuple):
    """Records that a variable's gradient has been reduced, but not yet applied."""

    variable: weakref.ref[Any]
    gradient: weakref.ref[Any]
    policy: ReductionPolicy


# Keyed by graph, then by the variable's id.
_reduced: weakref.WeakKeyDictionary[Any, dict[int, _ReducedGradient]] = weakref.WeakKeyDictionary()


class Reducer:
    """Takes gradients in the order of their variables, with None for a missing gradient."""

    def __init__(self, policy: ReductionPolicy) -> None:
        self.policy = policy
        self._mode: Reduction = (policy.op, 1 / policy.predivide, policy.predivide)

    def reduce(
        self, gradients: Tensors, variables: Tensors, settings: StepSettings = _UNKNOWN
    ) -> list[Any]:
        """Reduces gradients that the program sees before it applies them, and records that."""
        gradients = self._reduce(
            gradients, variables, [True] * len(variables), self._mode, settings
        )
        records = _reduced.setdefault(tf.compat.v1.get_default_graph(), {})
        for gradient, variable in zip(gradients, variables, strict=True):
            if gradient is not None and is_variable(variable):
                record = _ReducedGradient(weakref.ref(variable), weakref.ref(gradient), self.policy)
                records[id(variable)] = record
        return gradients

    def pending_reduction(
        self, gradients: Tensors, variables: Tensors, settings: StepSettings
    ) -> Callable[[Tensors], list[Any]]:
        """Returns a function that reduces those gradients that `reduce` has not reduced.

        If the program replaced a reduced gradient, as clipping does, the new tensor may or may not
        be the same on all ranks. It is averaged, which has no effect if it is.
        """
        records = _reduced.get(tf.compat.v1.get_default_graph(), {})
        new, replaced = [], []
        for gradient, variable in zip(gradients, variables, strict=True):
            record = records.pop(id(variable), None)
            known = record if record and record.variable() is variable else None
            new.append(known is None)
            replaced.append(known is not None and self._was_replaced(known, gradient))

        def finish(gradients: Tensors) -> list[Any]:
            gradients = self._reduce(gradients, variables, new, self._mode, settings)
            return self._reduce(gradients, variables, replaced, (_native.Average, 1.0, 1.0))

        return finish

    def _was_replaced(self, record: _ReducedGradient, gradient: Any) -> bool:
        other, variable = record.policy, [record.variable()]
        return (
            other is not self.policy
            and record.gradient() is not gradient
            and other.process_set.ranks == self.policy.process_set.ranks
            and other.are_local(variable) == self.policy.are_local(variable) == [False]
        )

    def _reduce(
        self,
        gradients: Tensors,
        variables: Tensors,
        mask: list[bool],
        mode: Reduction,
        settings: StepSettings | None = None,
    ) -> list[Any]:
        """With `settings`, the reduction is a step, and is checked."""
        gradients = list(gradients)
        policy = self.policy
        if not any(mask) or not policy.communicates():
            return gradients
        set_id = id_of(policy.process_set)
        local = policy.are_local(variables)
        indices = list(itertools.compress(range(len(gradients)), mask))

        kept = [index for index in indices if local[index] and gradients[index] is not None]
        if kept and policy.scale_local_gradients:
            members = job_info(set_id).size
            for index in kept:
                gradients[index] = divide(gradients[index], members)

        shared = [index for index in indices if not local[index]]
        for index, kind in zip(shared, self._agree_on_kinds(gradients, shared), strict=True):
            gradients[index] = _as_kind(gradients[index], kind, variables[index])
        own = {index: gradients[index] for index in shared}
        present = [index for index in shared if gradients[index] is not None]
        for bucket in self._buckets(present, variables):
            call = Call(set_id, label=f"gradients.{_format_ranges(bucket)}")
            reduced = reduce_mixed(call, [gradients[i] for i in bucket], mode, policy.compression)
            for index, gradient in zip(bucket, reduced, strict=True):
                gradients[index] = gradient
        if settings is None or not present:
            return gradients
        return check_step(own, gradients, variables, policy, settings)

    def _agree_on_kinds(self, gradients: list[Any], indices: list[int]) -> list[int]:
        """Takes the maximum over ranks in eager mode, where a branch may omit some gradients."""
        sparse = _DENSE if self.policy.sparse_as_dense else _SPARSE
        own = [
            _ABSENT if gradients[i] is None else sparse if is_sparse(gradients[i]) else _DENSE
            for i in indices
        ]
        if not own or not tf.executing_eagerly():
            return own
        call = Call(id_of(self.policy.process_set), label="gradients.kinds")
        return list(_kernels.allreduce(call, [tf.constant(own)], _native.Max)[0].numpy())

    def _buckets(self, indices: list[int], variables: Tensors) -> list[list[int]]:
        groups = self.policy.groups
        if isinstance(groups, int):
            edges = [len(indices) * part // groups for part in range(groups + 1)]
            return [indices[start:end] for start, end in itertools.pairwise(edges) if start < end]
        rest = {id(variables[index]): index for index in indices}
        listed = [[rest[id(v)] for v in group if id(v) in rest] for group in groups or ()]
        taken = set(itertools.chain(*listed))
        # Start at the end, because backward produces those gradients first.
        others = split_into_buckets((i for i in reversed(indices) if i not in taken), variables)
        return [sorted(bucket) for bucket in (*listed, *others) if bucket]


def _as_kind(gradient: Any, kind: int, variable: Any) -> Any:
    if kind == _ABSENT:
        return None
    if kind == _DENSE:
        return tf.zeros_like(variable) if gradient is None else tf.convert_to_tensor(gradient)
    if gradient is None:
        no_rows = tf.zeros([0, *variable.shape[1:]], variable.dtype)
        return tf.IndexedSlices(no_rows, tf.zeros([0], tf.int64), tf.constant(list(variable.shape)))
    shape = gradient.dense_shape
    shape = shape if shape is None else tf.cast(shape, tf.int64)
    return tf.IndexedSlices(gradient.values, tf.cast(gradient.indices, tf.int64), shape)


def _format_ranges(indices: list[int]) -> str:
    """Returns a label such as "0-5.7", so that buckets of different gradients never match."""
    runs = [
        [index for _, index in run]
        for _, run in itertools.groupby(enumerate(indices), lambda pair: pair[1] - pair[0])
    ]
    text = ".".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return text if len(text) <= 64 else f"{text[:48]}.{zlib.crc32(text.encode()):08x}"
