"""Reduces the gradients of a tape or an optimizer."""

import itertools
import weakref
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from roundel import _codes
from roundel._arguments import Reduction
from roundel._policy import Policy
from roundel._process_sets import id_of
from roundel.tensorflow import _kernels
from roundel.tensorflow._buckets import fill_buckets
from roundel.tensorflow._launch import Call, place
from roundel.tensorflow._reductions import is_sparse, reduce_mixed

_ABSENT, _SPARSE, _DENSE = range(3)


class _Receipt(NamedTuple):
    """Says that a variable's gradient has been reduced, and not yet applied."""

    variable: weakref.ref[Any]
    gradient: weakref.ref[Any]
    policy: Policy


_receipts: weakref.WeakKeyDictionary[Any, dict[int, _Receipt]] = weakref.WeakKeyDictionary()
"""By graph, and by the variable's id."""


class Reducer:
    """Gradients come in the order of their variables, and are None where there is none."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self._how: Reduction = (policy.op, 1 / policy.predivide, policy.predivide)

    def reduce(self, gradients: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        """For gradients that the program gets to see before they are applied."""
        gradients = self._reduce(gradients, variables, [True] * len(variables), self._how)
        receipts = _receipts.setdefault(tf.compat.v1.get_default_graph(), {})
        for gradient, variable in zip(gradients, variables, strict=True):
            if gradient is not None and hasattr(variable, "assign"):
                receipt = _Receipt(weakref.ref(variable), weakref.ref(gradient), self.policy)
                receipts[id(variable)] = receipt
        return gradients

    def remainder(
        self, gradients: Sequence[Any], variables: Sequence[Any]
    ) -> Callable[[Sequence[Any]], list[Any]]:
        """For gradients that are being applied: a function that does what `reduce` has not.

        One that a distributed tape has reduced and the program has replaced, as by clipping, cannot
        be told from a new one. It is averaged, which changes nothing if it is equal on all ranks.
        """
        receipts = _receipts.get(tf.compat.v1.get_default_graph(), {})
        new, doubtful = [], []
        for gradient, variable in zip(gradients, variables, strict=True):
            receipt = receipts.pop(id(variable), None)
            known = receipt if receipt and receipt.variable() is variable else None
            new.append(known is None)
            doubtful.append(known is not None and self._is_doubtful(known, gradient))

        def finish(gradients: Sequence[Any]) -> list[Any]:
            gradients = self._reduce(gradients, variables, new, self._how)
            return self._reduce(gradients, variables, doubtful, (_codes.Average, 1.0, 1.0))

        return finish

    def _is_doubtful(self, receipt: _Receipt, gradient: Any) -> bool:
        theirs, variable = receipt.policy, [receipt.variable()]
        return (
            theirs is not self.policy
            and receipt.gradient() is not gradient
            and theirs.process_set.ranks == self.policy.process_set.ranks
            and theirs.are_local(variable) == self.policy.are_local(variable) == [False]
        )

    def _reduce(
        self, gradients: Sequence[Any], variables: Sequence[Any], chosen: list[bool], how: Reduction
    ) -> list[Any]:
        gradients = list(gradients)
        policy = self.policy
        if not any(chosen) or not policy.communicates():
            return gradients
        set_id = id_of(policy.process_set)
        local = policy.are_local(variables)
        indices = list(itertools.compress(range(len(gradients)), chosen))

        kept = [index for index in indices if local[index] and gradients[index] is not None]
        if kept and policy.scale_local_gradients:
            members = place(set_id).size
            for index in kept:
                gradients[index] = divide(gradients[index], members)

        shared = [index for index in indices if not local[index]]
        for index, kind in zip(shared, self._kinds(gradients, shared), strict=True):
            gradients[index] = _as_kind(gradients[index], kind, variables[index])
        present = [index for index in shared if gradients[index] is not None]
        for bucket in self._buckets(present, variables):
            call = Call(set_id, label=f"gradients.{_ranges(bucket)}")
            reduced = reduce_mixed(call, [gradients[i] for i in bucket], how, policy.compression)
            for index, gradient in zip(bucket, reduced, strict=True):
                gradients[index] = gradient
        return gradients

    def _kinds(self, gradients: list[Any], indices: list[int]) -> list[int]:
        """In eager mode a branch may leave a rank without a gradient that others have."""
        sparse = _DENSE if self.policy.sparse_as_dense else _SPARSE
        own = [
            _ABSENT if gradients[i] is None else sparse if is_sparse(gradients[i]) else _DENSE
            for i in indices
        ]
        if not own or not tf.executing_eagerly():
            return own
        call = Call(id_of(self.policy.process_set), label="gradients.kinds")
        return list(_kernels.allreduce(call, [tf.constant(own)], _codes.Max)[0].numpy())

    def _buckets(self, indices: list[int], variables: Sequence[Any]) -> list[list[int]]:
        groups = self.policy.groups
        if isinstance(groups, int):
            edges = [len(indices) * part // groups for part in range(groups + 1)]
            return [indices[start:end] for start, end in itertools.pairwise(edges) if start < end]
        rest = {id(variables[index]): index for index in indices}
        listed = [[rest[id(v)] for v in group if id(v) in rest] for group in groups or ()]
        taken = set(itertools.chain(*listed))
        # From the end, where the gradients are ready first.
        others = fill_buckets((i for i in reversed(indices) if i not in taken), variables)
        return [sorted(bucket) for bucket in (*listed, *others) if bucket]


def divide(gradient: Any, count: Any) -> Any:
    divisor = tf.cast(count, gradient.dtype)
    if is_sparse(gradient):
        return tf.IndexedSlices(gradient.values / divisor, gradient.indices, gradient.dense_shape)
    return gradient / divisor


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


def _ranges(indices: list[int]) -> str:
    """Such as "0-5.7". Ranks whose graphs have different gradients then never pair by mistake."""
    runs = [
        [index for _, index in run]
        for _, run in itertools.groupby(enumerate(indices), lambda pair: pair[1] - pair[0])
    ]
    text = ".".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return text if len(text) <= 64 else f"{text[:48]}.{zlib.crc32(text.encode()):08x}"
