"""What PyTorch 2.14 and later get for a group: a `Backend`, inside their own `ProcessGroup`."""

import inspect
import os
from datetime import timedelta
from typing import Any

import torch
from torch._C._dynamo import eval_frame
from torch.distributed import distributed_c10d

from roundel.torch._distributed import NAME, _groups
from roundel.torch._distributed._calls import Calls
from roundel.torch._distributed._communicator import Communicator
from roundel.torch._distributed._work import RuntimeWork, Work


class Backend(Calls, torch._C._distributed_c10d.Backend):
    # Before PyTorch 2.16, the inherited properties recurse without end.
    supports_coalescing = supports_shrinking = False
    supports_reconfigure = supports_window = _supports_time_estimate = False
    supports_splitting = True

    def __init__(self, communicator: Communicator) -> None:
        super().__init__(communicator.rank, communicator.size)
        self.attach(communicator)

    @property
    def options(self) -> Any:
        return self.Options(NAME, timedelta(seconds=self.communicator.timeout))

    def split(self, store: Any, ranks: list[int], options: Any) -> "Backend | None":
        parent = self.communicator
        if parent.rank not in ranks:
            return None
        members = tuple(map(parent.job_rank, ranks))
        rank = ranks.index(parent.rank)
        return Backend(_groups.add(members, rank, options.group_name, options._timeout))

    def perform_nocolor_split(self, device: torch.device) -> None:
        """PyTorch calls it on the ranks outside a new group, because NCCL needs them."""


def _hide_from_compiler(*kinds: type) -> None:
    """Keeps `torch.compile` out of what PyTorch's C++ calls, without a wrapper's cost."""
    skip = eval_frame._FrameAction.SKIP
    for kind in kinds:
        members = (inspect.getattr_static(kind, name) for name in dir(kind))
        for method in filter(inspect.isfunction, members):
            eval_frame.set_code_exec_strategy(
                method.__code__, eval_frame._FrameExecStrategy(skip, skip)
            )


_hide_from_compiler(Backend, Work, RuntimeWork)

# The flight recorder doubles the cost of a small call, so it runs only if the user configures it.
if not any(map(os.environ.get, ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"))):
    vars(distributed_c10d).get("_FR_SELF_RECORDING_BACKENDS", set()).add(NAME)
