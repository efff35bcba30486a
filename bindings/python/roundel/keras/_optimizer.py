"""Making a Keras optimizer distributed, in a way that saved files do not show."""

import types
from typing import Any

from roundel._codes import Adasum, Average
from roundel._compression import Compressor, NoneCompressor
from roundel._policy import Groups, Policy
from roundel._process_sets import ProcessSet, global_process_set
from roundel.keras._flavor import backend, is_keras_2, keras
from roundel.keras._mixins import Distributed, core_of, is_built, mixin_for


def _distribute(optimizer: Any, policy: Policy) -> None:
    """Gives it a subclass that Keras saves under the name of its present class."""
    core = core_of(optimizer)
    mixin = mixin_for(core)
    if policy.op == Adasum:
        raise ValueError("a Keras optimizer takes op Average or Sum, not Adasum")
    if policy.passes > 1 and getattr(core, "gradient_accumulation_steps", None):
        raise ValueError("give backward_passes_per_step or gradient_accumulation_steps, not both")
    if policy.passes > 1 and backend.is_stateless:
        raise ValueError(
            "on JAX, give the optimizer gradient_accumulation_steps, not backward_passes_per_step"
        )
    plain = core._plain if isinstance(core, Distributed) else type(core)
    module = keras.utils.serialize_keras_object(core)["module"]
    members = {"__module__": module, "_plain": plain, "_policy": policy}
    subclass = types.new_class(
        plain.__name__, (mixin, plain), {}, lambda body: body.update(members)
    )

    package, _, name = keras.utils.get_registered_name(plain).rpartition(">")
    if package:
        # The second call has the name stand for the plain class again when a file is loaded.
        for each in (subclass, plain):
            keras.utils.register_keras_serializable(package, name)(each)
    vars(core).pop("_exchange", None)
    core.__class__ = subclass
    if core is not optimizer:
        optimizer.register_local_var = core.register_local_var


def distributed_copy(optimizer: Any, policy: Policy) -> Any:
    """One that has been built is made distributed itself, so that its state is kept."""
    core = core_of(optimizer)
    mixin_for(core)
    if not is_built(optimizer):
        with keras.utils.custom_object_scope({type(core).__name__: type(core)}):
            optimizer = type(optimizer).from_config(optimizer.get_config())
        # Keras leaves these out of the config.
        for name, value in vars(core).items():
            if name.startswith("_exclude_from_weight_decay"):
                setattr(core_of(optimizer), name, value)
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
    return distributed_copy(optimizer, Policy.from_arguments(locals()))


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
    """`DistributedOptimizer` under which the gradients of `local_layers` stay on this rank."""
    return distributed_copy(optimizer, Policy.from_arguments(locals()))


def load_model(
    filepath: Any,
    custom_optimizers: Any = None,
    custom_objects: dict[str, Any] | None = None,
    compression: type[Compressor] = NoneCompressor,
    legacy_opts: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Loads a model whose optimizer has its saved state, and averages gradients."""
    known = {each.__name__: each for each in custom_optimizers or ()}
    if legacy_opts and is_keras_2:
        known = vars(keras.optimizers.legacy) | known
    model = keras.models.load_model(filepath, custom_objects=known | (custom_objects or {}))
    if getattr(model, "optimizer", None) is not None:
        _distribute(model.optimizer, Policy(compression=compression, process_set=process_set))
    return model
