"""Batch normalisation over all ranks' batches."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from roundel import _native
from roundel._process_sets import LoadedSet, ProcessSet, global_process_set, id_of
from roundel.tensorflow import _kernels
from roundel.tensorflow._call import Call
from roundel.tensorflow._library import no_autograph


class SyncBatchNormalization(tf.keras.layers.BatchNormalization):
    """Batch normalisation that averages the members' moments in training, with equal weights.

    A subset is saved as its ranks. To train the loaded layer, register a set with those ranks.
    """

    def __init__(
        self,
        fused: bool | None = False,
        process_set: ProcessSet = global_process_set,
        **kwargs: Any,
    ) -> None:
        if fused is not False:
            raise ValueError("SyncBatchNormalization cannot be fused")
        if hasattr(self, "_fused_batch_norm"):  # The fused path of Keras 2 bypasses `_moments`.
            kwargs["fused"] = False
        super().__init__(**kwargs)
        self._members = process_set

    def get_config(self) -> dict[str, Any]:
        config: dict[str, Any] = super().get_config()
        config.pop("process_set", None)
        if self._members is not global_process_set:
            config["process_set"] = list(self._members.ranks)
        return config

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        if "process_set" in config:
            config = config | {"process_set": LoadedSet(config["process_set"])}
        return super().from_config(config)

    @no_autograph
    def _moments(self, *arguments: Any, **options: Any) -> tuple[Any, Any]:
        mean, variance = super()._moments(*arguments, **options)
        # Use float64, because the variance is recovered as a difference of squares.
        wide = tf.cast(mean, tf.float64)
        own = tf.stack([wide, tf.cast(variance, tf.float64) + wide * wide])
        call = Call(id_of(self._members), label="moments")
        first, second = tf.unstack(_kernels.allreduce(call, [own], _native.Average)[0])
        return tf.cast(first, mean.dtype), tf.cast(second - first * first, variance.dtype)


tf.keras.utils.register_keras_serializable("roundel")(SyncBatchNormalization)
