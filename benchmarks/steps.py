"""One rank of the training benchmark: times whole steps, with one library or with none.

Horovod's environment runs this on Python 3.9.
"""

from __future__ import annotations

import copy
import importlib
import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
from torch import nn

from cases import ALONE, MODELS
from worker import Gloo, HorovodInterface, Library

BLOCKS = 20
STEPS_PER_BLOCK = 3


def normalized(inputs: int, outputs: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return [convolution, nn.BatchNorm2d(outputs)]


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(
            *normalized(inputs, outputs, 3, stride), nn.ReLU(), *normalized(outputs, outputs, 3)
        )
        self.skip = nn.Conv2d(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.body(batch) + self.skip(batch))


def perceptron() -> tuple[nn.Module, tuple[int, ...]]:
    hidden = [layer for _ in range(3) for layer in (nn.Linear(2048, 2048), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(2048, 10)), (8, 2048)


def resnet20() -> tuple[nn.Module, tuple[int, ...]]:
    widths = [16] * 4 + [32] * 3 + [64] * 3
    blocks = [Residual(widths[index], widths[index + 1]) for index in range(9)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)]
    return nn.Sequential(nn.Conv2d(3, 16, 3, 1, 1), *blocks, *head), (8, 3, 32, 32)


def tiny_layers() -> tuple[nn.Module, tuple[int, ...]]:
    """Layer norms, whose gradients neither vanish nor explode over 200 layers."""
    return nn.Sequential(*(nn.LayerNorm(16) for _ in range(200))), (8, 16)


def time_steps(
    library: Library, model: nn.Module, optimizer: Any, batch: torch.Tensor
) -> list[float]:
    labels = torch.arange(len(batch)) % 10
    seconds = []
    library.barrier()
    for _ in range(STEPS_PER_BLOCK):
        start = time.perf_counter()
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch), labels).backward()
        optimizer.step()
        seconds.append(time.perf_counter() - start)
    return seconds[1:]


def lowest_decile(seconds: list[float]) -> float:
    """Avoids the median, which other tenants of the machine raise more than any library does."""
    return statistics.quantiles(seconds, n=10)[0]


def measure(library: Library, name: str, label: str, build: Any) -> dict[str, float]:
    torch.manual_seed(0)
    model, shape = build()
    torch.manual_seed(library.rank)
    batch = torch.randn(shape)
    baseline = copy.deepcopy(model)
    optimizer, local_sgd = (torch.optim.SGD(m.parameters(), 0.001, 0.9) for m in (model, baseline))
    if name == "gloo":
        model = nn.parallel.DistributedDataParallel(
            model, gradient_as_bucket_view=True, broadcast_buffers=False
        )
    elif name != ALONE:
        hvd = importlib.import_module(f"{name}.torch")
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())

    # Alternate with the baseline, because the machine's speed drifts by more than the difference.
    seconds, baseline_seconds = [], []
    for _ in range(BLOCKS):
        seconds += time_steps(library, model, optimizer, batch)
        baseline_seconds += time_steps(library, baseline, local_sgd, batch)
    checksum = sum(param.detach().double().sum().item() for param in model.parameters())
    if (library.broadcast_object(checksum) != checksum) != (name == ALONE and library.rank != 0):
        raise SystemExit(f"the replicas of {label} are not as they should be")
    return {label: lowest_decile(seconds), f"{label} {ALONE}": lowest_decile(baseline_seconds)}


def main() -> None:
    name, folder = sys.argv[1:]
    torch.set_num_threads(1)
    # In the baseline, Gloo only synchronizes the processes and is idle during the steps.
    library: Library = Gloo() if name in ("gloo", ALONE) else HorovodInterface(f"{name}.torch")
    results: dict[str, float] = {}
    for label, build in zip(MODELS, (perceptron, resnet20, tiny_layers)):
        results |= measure(library, name, label, build)
    Path(folder, f"{library.rank}.json").write_text(json.dumps(results))
    library.barrier()
    library.close()


if __name__ == "__main__":
    main()
