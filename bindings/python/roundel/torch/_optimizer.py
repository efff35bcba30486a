"""`DistributedOptimizer`: an optimizer whose steps use the gradients of all ranks."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from roundel import _membership, _native
from roundel._compat import zip_strict
from roundel._compression import Compressor, NoneCompressor
from roundel._policy import Groups, check_passes
from roundel._process_sets import ProcessSet, global_process_set, id_of
from roundel.torch import _plain
from roundel.torch._autograd import collectives
from roundel.torch._gradient import ReductionOptions
from roundel.torch._guard import Guard
from roundel.torch._nesting import optimizers_in, parameters_of, preserve_containers
from roundel.torch._reducer import Reducer
from roundel.torch._rounds import Phase
from roundel.torch._scaler import watch_scalers

if TYPE_CHECKING:
    from torch.optim import Optimizer as _Base
else:
    _Base = object  # Optimizer's methods would hide those of a wrapper that is no Optimizer.


class _Step:
    """Keeps a wrapper's `step` apart from the plain optimizer's. A scheduler replaces either."""

    def __get__(self, optimizer: Any, owner: Any) -> Any:
        if optimizer is None:
            return owner._distributed_step
        return owner._replaced_step or optimizer._distributed_step

    def __set__(self, optimizer: Any, step: Any) -> None:
        type(optimizer)._replaced_step = staticmethod(step)

    def __delete__(self, optimizer: Any) -> None:
        type(optimizer)._replaced_step = None


class _Distributed(_Base):
    """A mixin that precedes the wrapped optimizer's class in the method resolution order.

    An instance shares its `__dict__` with the wrapped optimizer, so that neither misses a change to
    the other. Each instance has a class of its own, which holds the attributes below.
    """

    _wrapped: torch.optim.Optimizer
    _reduction_options: ReductionOptions
    _reducer: Reducer | None = None  # None without peers, and with Adasum.
    _combines_updates = False
    _replaced_step: Any = None
    _weak_self: weakref.ref[Any]

    step: Any = _Step()

    def synchronize(self) -> None:
        """Reduces any unreduced gradients. Only needed when an accumulation window ends early."""
        if self._reducer:
            self._reducer.synchronize(Phase.SYNCHRONIZE)

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Does nothing, because `step` never reduces a gradient twice."""
        yield

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Makes backward only accumulate. The next backward outside the block reduces the sum."""
        reducer = self._reducer
        if reducer is None:
            yield
            return
        before = reducer.is_paused
        reducer.set_window(reducer.passes_per_step, is_paused=True)
        try:
            yield
        finally:
            reducer.set_window(reducer.passes_per_step, before)

    def set_backward_passes_per_step(self, passes: int) -> None:
        """Sets how many backward passes are accumulated before each reduction."""
        check_passes(passes)
        if self._reducer:
            self._reducer.set_window(passes, self._reducer.is_paused)

    def _distributed_step(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = self._begin_distributed_step(args, kwargs)
        loss = self._step_wrapped_class(args, kwargs)
        self._end_distributed_step()
        return loss

    # Stops PyTorch from adding the step hooks, which the wrapped class's step() already runs.
    _distributed_step.hooked = True  # type: ignore[attr-defined]

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        if self._reducer:
            self._reducer.before_zero_grad()
        super().zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if self._reducer:
            self._reducer.refresh_parameters()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        with preserve_containers(self):
            super().load_state_dict(state_dict)

    def _before_scaler(self) -> None:
        """All ranks must see the same overflows, even if the accumulation window ended early."""
        if self._reducer:
            if self._reducer.has_local_gradients():
                self.synchronize()
            self._reducer.check_gradients(is_loss_scaled=True)
        elif self._reduction_options.op == _native.Adasum:
            warnings.warn(
                "with op=Adasum, ranks that GradScaler has skip a step fall behind", stacklevel=3
            )

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Copies and pickles as the plain optimizer, which loads without Roundel."""
        return _plain.reduce_to_plain(self._wrapped)

    def __copy__(self) -> torch.optim.Optimizer:
        """A shallow copy has the same parameters, so its steps count as this optimizer's."""
        duplicate = copy.copy(self._wrapped)
        _plain.redirect_steps(duplicate, self)
        return duplicate

    def _begin_distributed_step(
        self, args: Any, kwargs: dict[str, Any]
    ) -> tuple[Any, dict[str, Any]]:
        """Reduces the gradients, or returns arguments for `step` whose closure does."""
        if args and callable(args[0]):
            args = (functools.partial(self._evaluate, args[0]), *args[1:])
        elif callable(kwargs.get("closure")):
            kwargs = kwargs | {"closure": functools.partial(self._evaluate, kwargs["closure"])}
        else:
            self._synchronize_for_step()
            return args, kwargs
        # A wrapper such as SAM reads the gradients before it calls the closure.
        if self._reducer and self._reducer.has_local_gradients() and len(optimizers_in(self)) > 1:
            self.synchronize()
        return args, kwargs

    def _end_distributed_step(self) -> None:
        if self._reducer:
            self._reducer.after_step(group.get("lr") for group in self.param_groups)

    def _step_wrapped_class(self, args: Any, kwargs: dict[str, Any]) -> Any:
        with _plain.stepping(self):
            loss = super().step(*args, **kwargs)
        # A scheduler created before the wrapping checks the plain optimizer for these attributes.
        attributes = vars(self)
        attributes["_opt_called"] = True
        if "_step_count" in attributes and "step" in attributes:
            attributes["_step_count"] += 1
        return loss

    def _synchronize_for_step(self) -> None:
        if self._reducer:
            self._reducer.synchronize(Phase.STEP)

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        loss = closure()
        self._synchronize_for_step()
        if self._reducer and _optimizers_of_class(self, torch.optim.LBFGS):
            # L-BFGS branches on the loss, so all ranks must see the same value.
            op, members = self._reduction_options.op, self._reduction_options.process_set
            value = torch.as_tensor(loss).detach()
            return collectives.allreduce(value, name="L-BFGS loss", op=op, process_set=members)
        return loss


class _DistributedAdasum(_Distributed):
    """Steps on the local gradients, then combines all ranks' parameter updates with Adasum."""

    _combines_updates = True
    _guard: Guard

    def skip_synchronize(self) -> Any:
        raise AssertionError("with op=Adasum, step() cannot skip the synchronization")

    def _distributed_step(self, *args: Any, **kwargs: Any) -> Any:
        params = [param for param in parameters_of(self) if param.requires_grad]
        starts = [param.detach().clone() for param in params]
        loss = self._step_wrapped_class(args, kwargs)
        with torch.no_grad():
            changes = collectives.grouped_allreduce(
                [param - start for param, start in zip_strict(params, starts)],
                name="changes of the parameters",
                compression=self._reduction_options.compression,
                op=_native.Adasum,
                process_set=self._reduction_options.process_set,
            )
            for param, start, change in zip_strict(params, starts, changes):
                torch.add(start, change, out=param)
        # The ranks' learning rates may differ, since only their combined update is applied.
        self._guard.check_replicas(params, "parameter.{}".format, rates=())
        return loss

    _distributed_step.hooked = True  # type: ignore[attr-defined]


def DistributedOptimizer(  # noqa: N802 - Horovod's name.
    optimizer: torch.optim.Optimizer,
    named_parameters: Iterable[tuple[str, torch.Tensor]] | None = None,
    compression: type[Compressor] = NoneCompressor,
    backward_passes_per_step: int = 1,
    op: int = _native.Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Groups = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns an optimizer with the same class, parameters and state that reduces its gradients.

    Gradients are reduced while every `backward_passes_per_step`-th backward pass runs, and are
    ready when it returns. A gradient that only some ranks have counts as zero on the others.
    `named_parameters` supplies the names for error messages.
    """
    if isinstance(optimizer, _Distributed):
        raise ValueError("optimizer is a DistributedOptimizer already")
    if op not in range(_native.Product + 1):
        raise ValueError(f"op {op!r} is not Average, Sum, Adasum, Min, Max or Product")
    if not 0 < gradient_predivide_factor < math.inf:
        raise ValueError(f"gradient_predivide_factor is {gradient_predivide_factor}")
    if gradient_predivide_factor != 1 and op != _native.Average:
        raise ValueError("gradient_predivide_factor needs op=Average")
    if not hasattr(compression, "compress"):
        raise TypeError(f"compression must be such as Compression.fp16, not {compression!r}")
    id_of(process_set)
    check_passes(backward_passes_per_step)
    params = parameters_of(optimizer)
    names = _checked_names(named_parameters, params)
    lists = _checked_groups((num_groups or None) if groups is None else groups, params)
    has_peers = process_set.included() and (len(process_set.ranks) > 1 or _membership.is_elastic())

    mixin = _DistributedAdasum if has_peers and op == _native.Adasum else _Distributed
    own_class: Any = type(type(optimizer).__name__, (mixin, type(optimizer)), {})
    distributed: _Distributed = object.__new__(own_class)
    distributed.__dict__ = vars(optimizer)
    options = ReductionOptions(
        op,
        gradient_predivide_factor,
        compression,
        sparse_as_dense,
        process_set,
        functools.partial(_needs_sparse_gradient, weakref.ref(distributed)),
    )
    own_class._wrapped, own_class._reduction_options = optimizer, options
    # Only the cycle collector frees a class, and the hooks must end with the optimizer.
    own_class._weak_self = weakref.ref(distributed, lambda _: _release(own_class))
    if has_peers and op != _native.Adasum:
        own_class._reducer = Reducer(options, distributed, names, lists)
    elif has_peers:
        own_class._guard = Guard(process_set)
    distributed.set_backward_passes_per_step(backward_passes_per_step)
    _plain.redirect_steps(optimizer, distributed)
    watch_scalers()
    return distributed


def _release(own_class: Any) -> None:
    own_class._wrapped = own_class._reducer = own_class._guard = own_class._replaced_step = None


def _optimizers_of_class(optimizer: object, kind: type) -> list[Any]:
    return [each for each in optimizers_in(optimizer) if isinstance(each, kind)]


def _needs_sparse_gradient(optimizer: weakref.ref[Any], param: torch.Tensor) -> bool:
    """PyTorch's other optimizers take a dense gradient, and most take no sparse one."""
    holders = _optimizers_of_class(optimizer(), torch.optim.SparseAdam)
    return any(param is each for holder in holders for each in parameters_of(holder))


def _checked_names(
    named_parameters: Iterable[tuple[str, torch.Tensor]] | None, params: Sequence[torch.Tensor]
) -> dict[torch.Tensor, str]:
    if named_parameters is None:
        return {}
    pairs = list(named_parameters)
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        raise ValueError("named_parameters must be (name, parameter) pairs")
    if repeated := [name for name, n in Counter(name for name, _ in pairs).items() if n > 1]:
        raise ValueError(f"named_parameters repeats these names: {repeated}")
    names = {param: str(name) for name, param in pairs}
    if unnamed := [list(param.shape) for param in params if param not in names]:
        raise ValueError(f"named_parameters lacks the optimizer's parameters of shapes {unnamed}")
    return names


def _checked_groups(groups: Groups, params: Sequence[torch.Tensor]) -> list[list[torch.Tensor]]:
    trainable = [param for param in params if param.requires_grad]
    if groups is None:
        return []
    if isinstance(groups, int):
        if groups < 1:
            raise ValueError(f"groups must be 1 or more, or a list, not {groups}")
        bounds = [len(trainable) * index // groups for index in range(groups + 1)]
        buckets = [trainable[bounds[index] : bounds[index + 1]] for index in range(groups)]
    else:
        lists = [list(group) for group in groups]
        listed = [param for group in lists for param in group]
        if not all(isinstance(param, torch.Tensor) for param in listed):
            raise ValueError("groups must be lists of parameters")
        if len(set(listed)) != len(listed):
            raise ValueError("a parameter appears more than once in groups")
        known = set(trainable)
        buckets = [[param for param in group if param in known] for group in lists]
    return [bucket for bucket in buckets if bucket]
