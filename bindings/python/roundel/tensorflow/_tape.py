"""A gradient tape whose gradients are reduced."""

from typing import Any

import tensorflow as tf

from roundel._compat import zip_strict
from roundel._compression import Compressor, NoneCompressor
from roundel._native import Average
from roundel._policy import Groups, ReductionPolicy
from roundel._process_sets import ProcessSet, global_process_set
from roundel.tensorflow._library import no_autograph
from roundel.tensorflow._reducer import Reducer


class _Tape(tf.GradientTape):
    __slots__ = ("_plain", "_reducer")

    def __init__(self, plain: Any, policy: ReductionPolicy) -> None:
        if not isinstance(plain, tf.GradientTape):
            raise TypeError(f"expected a tf.GradientTape, not {type(plain).__name__}")
        # Share the attributes, so that both tapes hold the same recording.
        self.__dict__ = plain.__dict__  # type: ignore[misc]
        self._plain: Any = plain._plain if isinstance(plain, _Tape) else plain
        self._reducer = Reducer(policy)

    def register_local_source(self, source: Any) -> None:
        """Excludes the source's gradient from the reduction."""
        self._reducer.policy.local_variables.append(source)

    @no_autograph
    def gradient(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
        **options: Any,
    ) -> Any:
        """Returns reduced gradients. Ranks match them by position in `sources`, never by name."""
        own = self._plain.gradient(target, sources, output_gradients, **options)
        reduced = self._reducer.reduce(tf.nest.flatten(own), tf.nest.flatten(sources))
        return tf.nest.pack_sequence_as(own, reduced)

    @no_autograph
    def get_local_and_global_gradients(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
    ) -> tuple[list[tuple[Any, Any]], list[tuple[Any, Any]]]:
        """Returns two lists of (source, gradient): the local sources, then the reduced ones."""
        sources = tf.nest.flatten(sources)
        pairs = zip_strict(sources, self.gradient(target, sources, output_gradients))
        lists: dict[bool, list[tuple[Any, Any]]] = {True: [], False: []}
        for pair, is_local in zip_strict(pairs, self._reducer.policy.are_local(sources)):
            lists[is_local].append(pair)
        return lists[True], lists[False]

    def jacobian(self, *arguments: Any, **options: Any) -> Any:
        """Returns this rank's Jacobian, which is not reduced."""
        return self._plain.jacobian(*arguments, **options)

    def batch_jacobian(self, *arguments: Any, **options: Any) -> Any:
        """Returns the Jacobians of this rank's examples, which are not reduced."""
        return self._plain.batch_jacobian(*arguments, **options)


@no_autograph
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
    """Wraps a tape, before or after it records, so that `gradient` returns reduced gradients."""
    return _Tape(gradtape, ReductionPolicy.from_arguments(locals()))


@no_autograph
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
    """Like `DistributedGradientTape`, but does not reduce the gradients of `local_layers`."""
    return _Tape(gradtape, ReductionPolicy.from_arguments(locals()))
