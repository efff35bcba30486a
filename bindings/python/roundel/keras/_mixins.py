"""Mixins that make a Keras optimizer distributed, one for each generation of optimizers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

from roundel._compat import zip_strict
from roundel._graph_step import StepSettings
from roundel._policy import ReductionPolicy, Tensors, Update
from roundel.keras._loader import backend, is_keras_2, keras


class ReductionState:
    """One optimizer's reduction state. Keras neither tracks nor saves a plain object like this."""

    def __init__(self, policy: ReductionPolicy) -> None:
        self.updater = backend.Updater(policy)
        self.before_next_update: Callable[[], None] | None = None
        self.is_updating = False

    def step(
        self,
        optimizer: Any,
        gradients: Tensors,
        variables: Tensors,
        update: Update,
        settings: StepSettings,
        **options: Any,
    ) -> Any:
        with backend.eager_scope():
            build(optimizer, variables)
            action, self.before_next_update = self.before_next_update, None
            if action is not None:
                action()

        def guarded_update(reduced: list[Any]) -> Any:
            self.is_updating = True
            try:
                return update(reduced)
            finally:
                self.is_updating = False

        def skip() -> Any:
            return optimizer.iterations.assign_add(1)

        return self.updater.step(gradients, variables, guarded_update, skip, settings, **options)


def unwrap(optimizer: Any) -> Any:
    """Returns the optimizer inside a `LossScaleOptimizer`, or else `optimizer` itself."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def settings_of(optimizer: Any) -> StepSettings:
    rate = unwrap(optimizer).learning_rate
    is_in_scaler = getattr(optimizer, "_is_wrapped_by_loss_scale_optimizer", False)  # Keras 2.
    # A legacy optimizer returns its schedule rather than the value.
    return StepSettings(
        [] if callable(rate) else [rate], is_in_scaler or unwrap(optimizer) is not optimizer
    )


def is_built(optimizer: Any) -> bool:
    if is_keras_2:
        inner = unwrap(optimizer)
        return bool(getattr(inner, "_built", False) or getattr(inner, "_slots", False))
    return bool(optimizer.built)


def build(optimizer: Any, variables: Tensors) -> None:
    if hasattr(optimizer, "_create_all_weights"):  # A legacy optimizer, which can add slots later.
        optimizer._create_all_weights(variables)
    elif not is_built(optimizer):
        optimizer.build(list(variables))


class Distributed:
    """Precedes the optimizer's own class, `_plain`, in the method resolution order."""

    _plain: ClassVar[Any]
    _policy: ClassVar[ReductionPolicy]

    @functools.cached_property
    def _reduction_state(self) -> ReductionState:
        return ReductionState(self._policy)

    def register_local_var(self, var: Any) -> None:
        """Excludes the variable's gradient from the reduction."""
        self._policy.local_variables.append(var)


class _Keras3(Distributed):
    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        _apply(self._reduction_state, self._plain.apply, self, grads, trainable_variables)


def _apply(reduction: ReductionState, plain: Any, optimizer: Any, grads: Any, given: Any) -> None:
    variables = list(optimizer._trainable_variables if given is None else given)
    # Let Keras raise its own error for lists that do not match.
    if reduction.is_updating or len(grads) != len(variables) or not variables:
        plain(optimizer, grads, given)
    else:

        def update(reduced: list[Any]) -> None:
            plain(optimizer, reduced, variables)

        reduction.step(optimizer, grads, variables, update, settings_of(optimizer))


@functools.cache
def _patch_loss_scaling() -> None:
    """Makes Keras 3's `LossScaleOptimizer` reduce gradients before its overflow check.

    It skips the inner optimizer on overflow, and all ranks must decide alike. Keras has no hook.
    """
    scaling = keras.optimizers.LossScaleOptimizer
    plain, plain_stateless = scaling.apply, scaling.stateless_apply

    @functools.wraps(plain)
    def apply(self: Any, grads: Any, trainable_variables: Any = None) -> None:
        if isinstance(self.inner_optimizer, Distributed):
            _apply(self.inner_optimizer._reduction_state, plain, self, grads, trainable_variables)
        else:
            plain(self, grads, trainable_variables)

    @functools.wraps(plain_stateless)
    def stateless_apply(
        self: Any, optimizer_variables: Any, grads: Any, trainable_variables: Any
    ) -> Any:
        def update(gradients: Any) -> Any:
            return plain_stateless(self, optimizer_variables, gradients, trainable_variables)

        if not isinstance(self.inner_optimizer, Distributed) or not self.built:
            return update(grads)
        # Outside a stateless scope, the variables hold no current values.
        rate = unwrap(self)._learning_rate
        pairs = zip_strict(self.variables, optimizer_variables)
        rates = [value for variable, value in pairs if variable is rate]
        settings = StepSettings(rates, is_loss_scaled=True, values=trainable_variables)
        return self.inner_optimizer._reduction_state.step(
            self, grads, self._trainable_variables, update, settings
        )

    scaling.apply = apply
    if backend.is_stateless:
        scaling.stateless_apply = stateless_apply


class _Keras2(Distributed):
    """Reduces when gradients are computed, as Horovod does, because programs clip afterwards."""

    def _reduce_pairs(self, pairs: Iterable[Any]) -> list[tuple[Any, Any]]:
        gradients, variables = _unzip(pairs)
        if self._policy.passes == 1:
            gradients = self._reduction_state.updater.reducer.reduce(
                gradients, variables, settings_of(self)
            )
        return list(zip_strict(gradients, variables))

    def _aggregate(self, pairs: Iterable[Any]) -> list[tuple[Any, Any]]:
        """A `LossScaleOptimizer` calls this before its overflow check."""
        gradients, variables = _unzip(pairs)
        reduce = self._reduction_state.updater.reducer.pending_reduction(
            gradients, variables, settings_of(self)
        )
        return list(zip_strict(reduce(gradients), variables))

    def apply_gradients(self, grads_and_vars: Any, name: str | None = None, **options: bool) -> Any:
        gradients, variables = _unzip(grads_and_vars)
        reduced = options.pop("skip_gradients_aggregation", False)
        reduced |= not options.pop("experimental_aggregate_gradients", True)

        def update(gradients: list[Any]) -> Any:
            pairs = list(zip_strict(gradients, variables))
            return self._plain.apply_gradients(
                self, pairs, name=name, experimental_aggregate_gradients=False, **options
            )

        return self._reduction_state.step(
            self, gradients, variables, update, settings_of(self), reduced=reduced
        )


class _Keras2Current(_Keras2):
    def compute_gradients(self, *arguments: Any, **options: Any) -> Any:
        return self._reduce_pairs(self._plain.compute_gradients(self, *arguments, **options))

    aggregate_gradients = _Keras2._aggregate


class _Keras2Legacy(_Keras2):
    def _compute_gradients(self, *arguments: Any, **options: Any) -> Any:
        return self._reduce_pairs(self._plain._compute_gradients(self, *arguments, **options))

    def get_gradients(self, loss: Any, params: Any) -> list[Any]:
        pairs = zip_strict(self._plain.get_gradients(self, loss, params), params)
        return _unzip(self._reduce_pairs(pairs))[0]

    _aggregate_gradients = _Keras2._aggregate


def _unzip(pairs: Iterable[Any]) -> tuple[list[Any], list[Any]]:
    pairs = list(pairs)
    return [gradient for gradient, _ in pairs], [variable for _, variable in pairs]


def mixin_for(optimizer: Any) -> type[Distributed]:
    if is_keras_2 and isinstance(optimizer, keras.optimizers.legacy.Optimizer):
        return _Keras2Legacy
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise ValueError(f"expected an optimizer of {keras.__name__}, not {optimizer!r}")
    if is_keras_2:
        return _Keras2Current
    _patch_loss_scaling()
    return _Keras3
