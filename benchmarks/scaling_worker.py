"""One rank of the benchmarks in scaling.py."""

import json
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import torch
from torch import nn

import cases
import roundel.torch as hvd
from steps import normalized
from worker import HorovodInterface

ROUNDS = 9
STEPS = 4


def tensors(library: HorovodInterface) -> dict[str, float]:
    max_count = max(cases.IN_FLIGHT)
    values = [torch.ones(cases.KIB // cases.FLOAT_BYTES) for _ in range(max_count)]
    names = [f"tensor/{index}" for index in range(max_count)]
    seconds = defaultdict(list)
    for _ in range(ROUNDS):
        for count in cases.IN_FLIGHT:
            chosen = values[:count], names[:count]
            for _ in range(3):
                library.barrier()
                start = time.perf_counter()
                library.reduce_many(*chosen)
                seconds[str(count)].append(time.perf_counter() - start)
    if not (values[-1] == library.size ** (3 * ROUNDS)).all():
        raise SystemExit("wrong sum")
    return {count: statistics.median(times) for count, times in seconds.items()}


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *(*normalized(inputs, width, 1), nn.ReLU()),
            *(*normalized(width, width, 3, stride), nn.ReLU()),
            *normalized(width, 4 * width, 1),
        )
        is_first = inputs != 4 * width
        self.skip = nn.Sequential(*normalized(inputs, 4 * width, 1, stride) if is_first else ())

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.body(batch) + self.skip(batch))


def resnet50() -> nn.Module:
    layers = [*normalized(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    channels = 64
    for width, blocks in cases.RESNET50_STAGES:
        for block in range(blocks):
            layers.append(Bottleneck(channels, width, 2 if block == 0 and width > 64 else 1))
            channels = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))


def timeline(library: HorovodInterface) -> dict[str, float]:
    """Uses one small image per step, so that little computation hides the timeline's cost."""
    model, batch = resnet50(), torch.randn(1, 3, 64, 64)
    optimizer = hvd.DistributedOptimizer(
        torch.optim.SGD(model.parameters(), 0), model.named_parameters()
    )
    seconds = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        for state in ("off", "on") * 2 * ROUNDS:
            if state == "on":
                hvd.start_timeline(f"{folder}/timeline.json")
            library.barrier()
            start = time.perf_counter()
            for _ in range(STEPS):
                optimizer.zero_grad()
                model(batch).sum().backward()
                optimizer.step()
            hvd.stop_timeline()  # Flushing the file is part of the cost.
            seconds[state].append((time.perf_counter() - start) / STEPS)
    return {state: statistics.median(times) for state, times in seconds.items()}


def guards(library: HorovodInterface) -> dict[str, float]:
    """Times the guards without forward and backward, whose noise would hide them."""
    model = resnet50()
    optimizer = hvd.DistributedOptimizer(
        torch.optim.SGD(model.parameters(), 0), model.named_parameters()
    )
    seconds = defaultdict(list)

    def time_step(label: str, batch: torch.Tensor | None = None) -> None:
        library.barrier()
        start = time.perf_counter()
        if batch is not None:
            optimizer.zero_grad()
            model(batch).sum().backward()
        optimizer.step()  # Without a backward pass, this reduces the same gradients again.
        seconds[label].append(time.perf_counter() - start)

    for size in cases.GUARDED_BATCHES * 2:
        time_step(str(size), torch.randn(size, 3, 224, 224))
    for mode in ("off", "warn") * 3:
        hvd.shutdown()
        os.environ.update(ROUNDEL_REPLICA_CHECK=mode, ROUNDEL_FINITE_CHECK=mode)
        hvd.init()
        for _ in range(ROUNDS * STEPS):
            time_step(mode)
    return {label: statistics.median_low(times) for label, times in seconds.items()}


def main() -> None:
    what, folder = sys.argv[1:]
    torch.set_num_threads(1)
    library = HorovodInterface("roundel.torch")
    results = {"tensors": tensors, "timeline": timeline, "guards": guards}[what](library)
    Path(folder, f"{library.rank}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main()
