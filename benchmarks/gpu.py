"""Compares the pack kernel with a device copy, and a training step with DDP, on CUDA tensors.

scripts/gpu runs this on every rank of a job.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import roundel.torch as hvd

REPEATS = 20


def select_device() -> torch.device:
    count = torch.cuda.device_count()
    if hvd.local_size() > count:
        # With different host ids, NCCL lets ranks share a GPU.
        os.environ["NCCL_HOSTID"] = str(hvd.rank())
    device = torch.device("cuda", hvd.local_rank() % count)
    torch.cuda.set_device(device)
    return device


def device_seconds(call: Callable[[], object], name: str) -> float:
    """Returns the GPU time per call of the kernels or copies whose names start with `name`."""
    call()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(REPEATS):
            call()
        torch.cuda.synchronize()
    events = [event for event in profile.events() or () if event.name.startswith(name)]
    if not events:
        raise RuntimeError(f"the profiler has seen no {name}")
    return float(sum(event.time_range.elapsed_us() for event in events)) / REPEATS / 1e6


def measure_packing(device: torch.device) -> None:
    """A group is packed and then unpacked, which moves as many bytes as two copies do."""
    print("| 120 MiB as | Pack and unpack, GB/s | Device copy, GB/s | Share |\n|---|--:|--:|--:|")
    for label, dtype, count, skip, factor in [
        ("30 float32", torch.float32, 30, 0, 1.0),
        ("300 float32", torch.float32, 300, 0, 1.0),
        ("300 float32, scaled", torch.float32, 300, 0, 0.5),
        ("300 bfloat16, scaled", torch.bfloat16, 300, 0, 0.5),
        ("300 float32, not aligned", torch.float32, 300, 1, 1.0),
    ]:
        length = (120 << 20) // count // dtype.itemsize
        group = [torch.ones(length + skip, dtype=dtype, device=device)[skip:] for _ in range(count)]
        ours, copy = compare_with_copy(group, factor)
        print(f"| {label} | {ours / 1e9:.0f} | {copy / 1e9:.0f} | {ours / copy:.0%} |")


def compare_with_copy(group: list[torch.Tensor], factor: float) -> tuple[float, float]:
    """Returns the bytes read and written per second by the kernel and by a device copy."""
    source = torch.cat(group)
    target = torch.empty_like(source)

    def reduce() -> None:
        hvd.grouped_allreduce_(group, prescale_factor=factor, postscale_factor=1 / factor)

    ours = device_seconds(reduce, "roundel_move")
    copy = device_seconds(lambda: target.copy_(source), "Memcpy DtoD")
    return 4 * source.nbytes / ours, 2 * source.nbytes / copy


def make_step(device: torch.device, library: str) -> Callable[[], None]:
    torch.manual_seed(0)
    layers = (torch.nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True) for _ in range(6))
    model: torch.nn.Module = torch.nn.Sequential(*layers).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    if library == "Roundel":
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    elif library == "DDP":
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    batch = torch.randn(32, 256, 768, device=device)

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16):
            loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()

    return step


def seconds_per_step(step: Callable[[], None]) -> float:
    torch.cuda.synchronize()
    hvd.barrier()
    start = time.perf_counter()
    for _ in range(REPEATS):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / REPEATS


def measure_steps(device: torch.device) -> None:
    with tempfile.TemporaryDirectory() as folder:
        init_method = hvd.broadcast_object(f"file://{folder}/rendezvous")
        dist.init_process_group("nccl", init_method, rank=hvd.rank(), world_size=hvd.size())
        steps = {name: make_step(device, name) for name in ("No communication", "Roundel", "DDP")}
        # Alternate the libraries, so that drift affects all equally. The first round warms up.
        rounds = [[seconds_per_step(step) for step in steps.values()] for _ in range(4)][1:]
        dist.destroy_process_group()
        hvd.barrier()
    if hvd.rank() == 0:
        gpus = min(hvd.size(), torch.cuda.device_count())
        print(f"| {hvd.size()} ranks on {gpus} of {torch.cuda.get_device_name()} | Step, ms |")
        print("|---|--:|")
        for name, *seconds in zip(steps, *rounds, strict=True):
            print(f"| {name} | {1e3 * statistics.median(seconds):.1f} |")


if __name__ == "__main__":
    parts = {"packing": measure_packing, "steps": measure_steps}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    measure = parts[parser.parse_args().part]
    hvd.init()
    measure(select_device())
