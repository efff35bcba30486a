"""The checks for drifting replicas and for the source of a NaN."""

from __future__ import annotations

import itertools
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch._compile import _disable_dynamo as no_dynamo

from roundel import _native
from roundel._process_sets import ProcessSet, id_of
from roundel._threads import is_in_library
from roundel.torch._adapter import is_supported
from roundel.torch._autograd import collectives


class Guard:
    """Checks the steps of one optimizer, and warns or raises if it finds something."""

    def __init__(self, process_set: ProcessSet, is_before_update: bool = False) -> None:
        self._process_set = process_set
        self._is_before_update = is_before_update
        self._guard = _native.guard_create(collectives._framework)
        self._given: tuple[torch.Tensor, ...] = ()

    @no_dynamo
    def check_gradients(self, reducer: _native.Reducer, is_loss_scaled: bool = False) -> None:
        """Reports what the reducer has found for the coming step. Does not communicate."""
        step = _native.guard_steps(self._guard) + 1
        _warn(_native.reducer_end_step(reducer, step, is_loss_scaled))

    @no_dynamo
    def check_replicas(
        self, params: Sequence[torch.Tensor], name_of: Callable[[int], str], rates: Iterable[Any]
    ) -> None:
        """Ends a step. `name_of` takes a position in `params`."""
        if params is not self._given and not _native.are_identical([params], self._given):
            self._select(params, name_of)
        # Reading a rate on a GPU would make the host wait. A difference shows in the parameters.
        numbers = tuple(float(each) for each in rates if _is_host_number(each))
        members = self._process_set_id()
        _warn(_native.guard_check(self._guard, members, numbers, self._is_before_update))

    def _process_set_id(self) -> int:
        return id_of(self._process_set)

    def _select(self, params: Sequence[torch.Tensor], name_of: Callable[[int], str]) -> None:
        """Leaves out what the runtime cannot read, such as a frozen layer on another GPU."""
        gpu = next((each.device for each in params if each.is_cuda and each.requires_grad), None)
        positions = [
            position
            for position, each in enumerate(params)
            if _has_plain_memory(each) and (each.is_cpu or each.device == gpu)
        ]
        selected = tuple(params[position] for position in positions)
        _native.guard_select(self._guard, tuple(map(name_of, positions)), selected)
        self._given = tuple(params)


def _has_plain_memory(param: torch.Tensor) -> bool:
    is_wrapper = type(param).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return not is_wrapper and is_supported(param) and not (param.is_conj() or param.is_neg())


def _is_host_number(rate: object) -> bool:
    if isinstance(rate, torch.Tensor):
        return rate.is_cpu and rate.numel() == 1
    return hasattr(rate, "__float__")


def _warn(message: str | None) -> None:
    """Attributes the warning to the program's own line."""
    if message:
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        depth = len(list(itertools.takewhile(is_in_library, frames)))
        warnings.warn(message, RuntimeWarning, stacklevel=depth + 1)
