"""The adapter for PyTorch tensors."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch
from torch.autograd.graph import increment_version

from roundel import _native
from roundel._adapter import Adapter
from roundel._compat import zip_strict
from roundel._native import DTYPE_NAMES
from roundel.torch import _graphs

# Before PyTorch 2.3, uint8 is the only unsigned dtype.
_CODES = {
    getattr(torch, name): code for code, name in enumerate(DTYPE_NAMES) if hasattr(torch, name)
}


def _is_on_supported_device(tensor: torch.Tensor) -> bool:
    # PyTorch for ROCm calls its devices "cuda" too.
    return tensor.is_cpu or (tensor.is_cuda and torch.version.hip is None)


def is_supported(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not tensor.is_nested
    return _is_on_supported_device(tensor) and is_dense and tensor.dtype in _CODES


def _checked(tensor: object) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"expected a torch.Tensor, not {type(tensor).__name__}")
    if not _is_on_supported_device(tensor):
        raise ValueError(
            f"tensors on {tensor.device} are not supported; move it to the CPU or CUDA"
        )
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise ValueError("this takes no sparse or nested tensor; see sparse_allreduce_async")
    if tensor.dtype not in _CODES:
        supported = ", ".join(DTYPE_NAMES)
        raise ValueError(f"dtype {tensor.dtype} is not supported; these are: {supported}")
    return tensor


def _increment_versions(tensors: tuple[torch.Tensor, ...]) -> None:
    for tensor in tensors:
        if not tensor.is_inference():
            increment_version(tensor)


class TorchAdapter(Adapter[torch.Tensor]):
    plain_types = (torch.Tensor, torch.nn.Parameter)
    # Conjugate views are lazy too, but the extension reads all complex tensors through `view`.
    is_lazy = staticmethod(torch.Tensor.is_neg)
    memory_of = staticmethod(torch.Tensor.untyped_storage)
    # The private function avoids a Python wrapper. Before PyTorch 2.5 it takes only one tensor, and
    # rejects tensors from inference mode.
    overwritten = staticmethod(
        getattr(torch._C, "_increment_version", _increment_versions)
        if torch.__version__ >= "2.5"
        else _increment_versions
    )

    def to_input(self, value: object) -> torch.Tensor:
        if isinstance(value, (np.ndarray, np.generic)):
            value = torch.from_numpy(np.array(value))
        value = _checked(value)
        return value.resolve_conj().resolve_neg() if value.is_conj() or value.is_neg() else value

    def view(self, tensor: object, to_be_overwritten: bool) -> _native.View:
        tensor = _checked(tensor)
        if tensor.is_conj() or tensor.is_neg():
            raise ValueError("cannot write to a conjugate or negative view; clone() it first")
        size = tensor.element_size()
        strides = tuple([stride * size for stride in tensor.stride()])
        view = (tensor.data_ptr(), _CODES[tensor.dtype], tensor.shape, strides)
        return view if tensor.is_cpu else (*view, tensor.get_device())

    def current_stream(self, gpu: int) -> torch.cuda.Stream:
        if torch.cuda.is_current_stream_capturing():
            _graphs.watch_capture()
        return torch.cuda.current_stream(gpu)

    # A stream without work, so that a gather need not wait for the kernels queued after it.
    allocation_stream = staticmethod(functools.cache(torch.cuda.Stream))

    def empty_on(
        self, stream: torch.cuda.Stream, dtype: int, shape: tuple[int, ...]
    ) -> torch.Tensor:
        torch_dtype = getattr(torch, DTYPE_NAMES[dtype])
        # Set the device first: querying a new thread's current stream would initialise GPU 0.
        gpu = stream.device.index
        with torch.cuda.device(gpu), torch.cuda.stream(self.allocation_stream(gpu)):
            tensor = torch.empty(shape, dtype=torch_dtype, device=stream.device)
        tensor.record_stream(stream)
        return tensor

    def empty_like(self, tensor: torch.Tensor, rows: int | None = None) -> torch.Tensor:
        if rows is None:
            return torch.empty_like(tensor)
        return tensor.new_empty((rows, *tensor.shape[1:]))

    def from_values(self, values: Any, dtype: str) -> torch.Tensor:
        return torch.tensor(values, dtype=getattr(torch, dtype), device="cpu")

    def from_block(self, buffer: Any, dtype: int, shape: tuple[int, ...]) -> torch.Tensor:
        torch_dtype = getattr(torch, DTYPE_NAMES[dtype])
        if 0 in shape:
            return torch.empty(shape, dtype=torch_dtype, device="cpu")
        # Detach, because autograd forbids modifying a view that a custom function returns.
        return torch.frombuffer(buffer, dtype=torch_dtype).view(shape).detach()


def extent(tensor: torch.Tensor) -> tuple[int, int]:
    """Returns the address of the first element, and that of the end of the last."""
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum((size - 1) * step for size, step in zip_strict(tensor.shape, tensor.stride()))
    return start, start + (last + 1) * tensor.element_size()
