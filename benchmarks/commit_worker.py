"""One rank of the benchmark of commits, whose state has 100 MB on each rank."""

import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import roundel.torch as hvd

STATE_BYTES = 100_000_000
WIDTH, LAYERS = 1021, 8
"""Their weights and Adam's two moments make up that size."""
SAMPLES = 12


def seconds_of(function: Callable[[], object]) -> float:
    hvd.barrier()
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


@hvd.elastic.run
def measure(state: hvd.elastic.TorchState) -> dict[str, float]:
    source, target = torch.ones(STATE_BYTES // 4), torch.zeros(STATE_BYTES // 4)

    def step() -> None:
        state.optimizer.zero_grad()
        state.model(torch.ones(1, WIDTH)).sum().backward()
        state.optimizer.step()

    times: dict[str, list[float]] = {"commit": [], "step": [], "copy": []}
    for _ in range(SAMPLES):
        alone = seconds_of(step)
        times["copy"].append(seconds_of(lambda: target.copy_(source)))
        times["commit"].append(seconds_of(state.commit))
        start = time.perf_counter()  # No barrier, because it would wait for the commit's copy.
        step()
        times["step"].append(time.perf_counter() - start - alone)
    return {part: statistics.median(seconds) for part, seconds in times.items()}


def build(label: str) -> nn.Module:
    if label == "DDP":
        layers = (nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))
        return nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS * hvd.size())))
    mesh = init_device_mesh("cpu", (hvd.size(),))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


def main() -> None:
    dist.init_process_group("roundel")
    results: dict[str, float] = {}
    for label in ("DDP", "FSDP2"):
        model = build(label)
        times = measure(hvd.elastic.TorchState(model, torch.optim.Adam(model.parameters())))
        results |= {f"{label} {part}": seconds for part, seconds in times.items()}
    Path(sys.argv[1], f"{hvd.rank()}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main()
