"""Compares the pack kernel with a device copy, and calls and steps with torch.distributed on NCCL.

scripts/gpu runs this on every rank of a job.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import roundel.torch as hvd
from cases import FLOAT_BYTES, MIB
from roundel import _membership
from scaling_worker import resnet50
from setups import print_table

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


def time_in_turns(calls: list[Callable[[], object]]) -> list[tuple[float, float]]:
    """Returns the median seconds of each call: until it returns, and until the GPU is done."""

    def time_once(call: Callable[[], object]) -> tuple[float, float]:
        torch.cuda.synchronize()
        hvd.barrier()
        start = time.perf_counter()
        for _ in range(REPEATS):
            call()
        returned = time.perf_counter()
        torch.cuda.synchronize()
        return (returned - start) / REPEATS, (time.perf_counter() - start) / REPEATS

    # Alternate the calls, so that drift affects all equally. The first round warms up.
    rounds = [[time_once(call) for call in calls] for _ in range(4)][1:]
    return [
        (statistics.median(host for host, _ in times), statistics.median(done for _, done in times))
        for times in zip(*rounds, strict=True)
    ]


def report(header: list[str], rows: list[list[str]]) -> None:
    if hvd.rank() == 0:
        gpus = min(hvd.size(), torch.cuda.device_count())
        print_table(
            [f"{hvd.size()} ranks on {gpus} of {torch.cuda.get_device_name()}", *header], rows
        )


def measure_calls(device: torch.device) -> None:
    def call(reduce: Callable[[torch.Tensor], object], tensor: torch.Tensor, reads: bool) -> None:
        reduce(tensor)
        if reads:
            tensor.item()

    rows = []
    for label, size, reads in [
        ("4 B", 4, False),
        ("4 B, read back", 4, True),
        ("1 MiB", MIB, False),
        ("64 MiB", 64 * MIB, False),
    ]:
        tensor = torch.zeros(size // FLOAT_BYTES, device=device)
        reductions = (partial(hvd.allreduce_, op=hvd.Sum), dist.all_reduce)
        times = time_in_turns([partial(call, each, tensor, reads) for each in reductions])
        rows.append([label, *(f"{seconds * 1e6:,.1f}" for pair in times for seconds in pair)])
    report([f"{who} {what}, µs" for who in ("Roundel", "NCCL") for what in ("host", "total")], rows)


def transformer(vocabulary: int) -> nn.Module:
    """Has the layers and widths of BERT-base and of GPT-2, with tied embeddings."""
    embedding, head = nn.Embedding(vocabulary, 768), nn.Linear(768, vocabulary)
    head.weight = embedding.weight
    layers = (nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True) for _ in range(12))
    return nn.Sequential(embedding, *layers, head)


def make_step(model: nn.Module, batch: torch.Tensor, library: str) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    if library == "Roundel":
        # Only an elastic job reduces even if it has one rank, which shows the library's own cost.
        with mock.patch.object(_membership, "is_elastic", return_value=True):
            optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    elif library == "DDP":
        model = DistributedDataParallel(
            model, gradient_as_bucket_view=True, broadcast_buffers=False
        )

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(batch.device.type, torch.bfloat16):
            loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()

    return step


def measure_steps(device: torch.device) -> None:
    libraries, rows = ["No communication", "Roundel", "DDP"], []
    models: list[tuple[str, Callable[[], nn.Module], torch.Tensor]] = [
        ("ResNet-50", resnet50, torch.randn(64, 3, 224, 224)),
        ("BERT-sized", partial(transformer, 30_522), torch.randint(30_000, (16, 128))),
        ("GPT-2-sized", partial(transformer, 50_257), torch.randint(30_000, (8, 1024))),
    ]
    for label, build, batch in models:
        torch.manual_seed(0)
        times = time_in_turns(
            [make_step(build().to(device), batch.to(device), each) for each in libraries]
        )
        rows.append([label, *(f"{total * 1e3:.1f}" for _, total in times)])
    report([f"{each}, ms" for each in libraries], rows)


if __name__ == "__main__":
    parts: dict[str, Callable[[torch.device], None]] = {
        "packing": measure_packing,
        "calls": measure_calls,
        "steps": measure_steps,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    measure = parts[parser.parse_args().part]
    hvd.init()
    device = select_device()
    if measure is not measure_packing:
        dist.init_process_group("nccl")
    measure(device)
