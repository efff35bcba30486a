"""What a commit needs to know about PyTorch's tensors and random generators."""

import copy
import sys
from typing import Any

import torch
from torch import Tensor

from roundel._commit import Part
from roundel._numpy_adapter import Array
from roundel.torch._state import map_leaves


def is_instance(value: object, module: str, name: str) -> bool:
    """For classes whose module is slow to import."""
    return isinstance(value, getattr(sys.modules.get(f"torch.distributed.{module}"), name, ()))


def is_shard(value: object) -> bool:
    return is_instance(value, "tensor", "DTensor")


def deep_copy(tree: Any) -> Any:
    """`copy.deepcopy` would copy each shard's memory twice, and its mesh too."""
    memo: dict[int, Any] = {}

    def copy_shard(leaf: Any) -> None:
        if is_shard(leaf):
            memo[id(leaf)] = with_local(leaf, leaf._local_tensor.detach().clone())

    map_leaves(copy_shard, tree)
    return copy.deepcopy(tree, memo)


def with_local(shard: Any, local: Tensor) -> Any:
    return type(shard)(local, shard._spec, requires_grad=False)


def reduce(value: object) -> Any:
    """Pickles a tensor as a NumPy view of its bytes, which keeps the order of its strides."""
    if type(value) is not Tensor or value.layout != torch.strided or not value.numel():
        return NotImplemented
    if value.requires_grad or value.is_quantized or not (value.is_cpu or value.is_cuda):
        return NotImplemented
    order = sorted(range(value.dim()), key=value.stride, reverse=True)
    dense = value.resolve_conj().resolve_neg().permute(order).cpu().contiguous()
    flat = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()
    return _rebuild, (flat, value.dtype, dense.shape, order, value.device.type)


def _rebuild(
    flat: Array, dtype: torch.dtype, shape: torch.Size, order: list[int], device: str
) -> Tensor:
    """A GPU's tensor goes to this process's current GPU."""
    dense = torch.from_numpy(flat).view(dtype).view(shape)
    return dense.permute(sorted(range(len(order)), key=order.__getitem__)).to(device)


def get_generators() -> Part:
    on_gpu = {"torch.cuda": torch.cuda.get_rng_state()} if torch.cuda.is_initialized() else {}
    return {"torch": torch.get_rng_state(), **on_gpu}


def set_generators(states: Part) -> None:
    if "torch" in states:
        torch.set_rng_state(states["torch"].clone())
    if "torch.cuda" in states:
        torch.cuda.set_rng_state(states["torch.cuda"].clone())
