"""Makes a Keras optimizer distributed, while saved models still name the plain optimizer."""

from __future__ import annotations

import types
from typing import Any

from roundel._compression import Compressor, NoneCompressor
from roundel._native import Adasum, Average
from roundel._policy import Groups, ReductionPolicy
from roundel._process_sets import ProcessSet, global_process_set
from roundel.keras._loader import backend, is_keras_2, keras
from roundel.keras._mixins import Distributed, is_built, mixin_for, unwrap


def _distribute(optimizer: Any, policy: ReductionPolicy) -> None:
    """Changes the optimizer's class to a subclass that Keras saves under the original name."""
    inner = unwrap(optimizer)
    mixin = mixin_for(inner)
    if policy.op == Adasum:
        raise ValueError("a Keras optimizer takes op Average or Sum, not Adasum")
    if policy.passes > 1 and getattr(inner, "gradient_accumulation_steps", None):
        raise ValueError("give backward_passes_per_step or gradient_accumulation_steps, not both")
    if policy.passes > 1 and backend.is_stateless:
        raise ValueError(
            "on JAX, give the optimizer gradient_accumulation_steps, not backward_passes_per_step"
        )
    plain = inner._plain if isinstance(inner, Distributed) else type(inner)
    module = keras.utils.serialize_keras_object(inner)["module"]
    members = {"__module__": module, "_plain": plain, "_policy": policy}
    subclass = types.new_class(
        plain.__name__, (mixin, plain), {}, lambda body: body.update(members)
    )

    package, _, name = keras.utils.get_registered_name(plain).rpartition(">")
    if package:
        # Register the plain class last, so that loading a file resolves the name to it.
        for each in (subclass, plain):
            keras.utils.register_keras_serializable(package, name)(each)
    vars(inner).pop("_reduction_state", None)
    inner.__class__ = subclass
    if inner is not optimizer:
        optimizer.register_local_var = inner.register_local_var


def distributed_copy(optimizer: Any, policy: ReductionPolicy) -> Any:
    """Returns a distributed copy. A built optimizer is converted in place, to keep its state."""
    inner = unwrap(optimizer)
    mixin_for(inner)
    if not is_built(optimizer):
        with keras.utils.custom_object_scope({type(inner).__name__: type(inner)}):
            optimizer = type(optimizer).from_config(optimizer.get_config())
        # Keras leaves these out of the config.
        for name, value in vars(inner).items():
            if name.startswith("_exclude_from_weight_decay"):
                setattr(unwrap(optimizer), name, value)
    _distribute(optimizer, policy)
    return optimizer


def DistributedOptimizer(  # noqa: N802 - Horovod's name.
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: type[Compressor] = NoneCompressor,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Groups = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """Returns an optimizer that reduces gradients before it checks, clips and applies them."""
    return distributed_copy(optimizer, ReductionPolicy.from_arguments(locals()))


def PartialDistributedOptimizer(  # noqa: N802 - Horovod's name.
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: type[Compressor] = NoneCompressor,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    groups: Groups = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
) -> Any:
    """Like `DistributedOptimizer`, but does not reduce the gradients of `local_layers`."""
    return distributed_copy(optimizer, ReductionPolicy.from_arguments(locals()))


def load_model(
    filepath: Any,
    custom_optimizers: Any = None,
    custom_objects: dict[str, Any] | None = None,
    compression: type[Compressor] = NoneCompressor,
    legacy_opts: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Loads a model, and makes its optimizer distributed while keeping the saved state."""
    known = {each.__name__: each for each in custom_optimizers or ()}
    if legacy_opts and is_keras_2:
        known = vars(keras.optimizers.legacy) | known
    model = keras.models.load_model(filepath, custom_objects=known | (custom_objects or {}))
    if getattr(model, "optimizer", None) is not None:
        _distribute(
            model.optimizer, ReductionPolicy(compression=compression, process_set=process_set)
        )
    return model
