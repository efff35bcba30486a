"""A gradient tape whose gradients are reduced."""

from typing import Any

import tensorflow as tf

from roundel._codes import Average
from roundel._compression import Compressor, NoneCompressor
from roundel._policy import Groups, Policy
from roundel._process_sets import ProcessSet, global_process_set
from roundel.tensorflow._library import untraced
from roundel.tensorflow._reducer import Reducer


class _Tape(tf.GradientTape):
    __slots__ = ("_plain", "_reducer")

    def __init__(self, plain: Any, policy: Policy) -> None:
        if not isinstance(plain, tf.GradientTape):
            raise TypeError(f"expected a tf.GradientTape, not {type(plain).__name__}")
        # Shared, so that the two record as one.
        self.__dict__ = plain.__dict__  # type: ignore[misc]
        self._plain: Any = plain._plain if isinstance(plain, _Tape) else plain
        self._reducer = Reducer(policy)

    def register_local_source(self, source: Any) -> None:
        """Its gradient stays on this rank."""
        self._reducer.policy.local_variables.append(source)

    @untraced
    def gradient(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
        **options: Any,
    ) -> Any:
        """Ranks pair gradients by their places in `sources`, whatever `use_generic_names` is."""
        own = self._plain.gradient(target, sources, output_gradients, **options)
        reduced = self._reducer.reduce(tf.nest.flatten(own), tf.nest.flatten(sources))
        return tf.nest.pack_sequence_as(own, reduced)

    @untraced
    def get_local_and_global_gradients(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
    ) -> tuple[list[tuple[Any, Any]], list[tuple[Any, Any]]]:
        """Returns two lists of (source, gradient)."""
        sources = tf.nest.flatten(sources)
        pairs = zip(sources, self.gradient(target, sources, output_gradients), strict=True)
        lists: dict[bool, list[tuple[Any, Any]]] = {True: [], False: []}
        for pair, is_local in zip(pairs, self._reducer.policy.are_local(sources), strict=True):
            lists[is_local].append(pair)
        return lists[True], lists[False]

    # These call `gradient` for each row, and are about this rank's own examples.

    def jacobian(self, *arguments: Any, **options: Any) -> Any:
        return self._plain.jacobian(*arguments, **options)

    def batch_jacobian(self, *arguments: Any, **options: Any) -> Any:
        return self._plain.batch_jacobian(*arguments, **options)


@untraced
def DistributedGradientTape(  # noqa: N802 - Horovod's name.
    gradtape: Any,
    device_dense: str = "",
    device_sparse: str = "",
    compression: type[Compressor] = NoneCompressor,
    sparse_as_dense: bool = False,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Groups = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """Wraps a tape, before or after it records, so that `gradient` returns the ranks' average."""
    return _Tape(gradtape, Policy.from_arguments(locals()))


@untraced
def PartialDistributedGradientTape(  # noqa: N802 - Horovod's name.
    gradtape: Any,
    device_dense: str = "",
    device_sparse: str = "",
    compression: type[Compressor] = NoneCompressor,
    sparse_as_dense: bool = False,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Groups = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
) -> Any:
    """`DistributedGradientTape` under which the gradients of `local_layers` stay on this rank."""
    return _Tape(gradtape, Policy.from_arguments(locals()))
