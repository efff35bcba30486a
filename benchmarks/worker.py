"""One rank of the collectives benchmark: times every case on one library, from PyTorch.

Horovod's environment runs this on Python 3.9.
"""

from __future__ import annotations

import argparse
import copy
import importlib
import json
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol, Union

import torch

import cases


class Reducer(Protocol):
    """Sums tensors in place over all ranks."""

    def reduce(self, tensor: torch.Tensor, name: str) -> None: ...

    def reduce_many(self, tensors: list[torch.Tensor], names: list[str]) -> None: ...


class HorovodInterface:
    """Drives Roundel or Horovod through the same calls."""

    def __init__(self, module: str) -> None:
        self.hvd = importlib.import_module(module)
        self.hvd.init()
        self.rank: int = self.hvd.rank()
        self.size: int = self.hvd.size()

    def barrier(self) -> None:
        self.hvd.barrier()

    def reduce(self, tensor: torch.Tensor, name: str) -> None:
        self.hvd.allreduce_(tensor, name=name, op=self.hvd.Sum)

    def reduce_many(self, tensors: list[torch.Tensor], names: list[str]) -> None:
        hvd = self.hvd
        handles = [hvd.allreduce_async_(t, name=n, op=hvd.Sum) for t, n in zip(tensors, names)]
        for handle in handles:
            hvd.synchronize(handle)

    def broadcast_object(self, value: Any) -> Any:
        return self.hvd.broadcast_object(value, root_rank=0)

    def close(self) -> None:
        self.hvd.shutdown()


class Gloo:
    """Drives a back end of torch.distributed, which is Gloo by default."""

    def __init__(self, backend: str = "gloo") -> None:
        self.dist = importlib.import_module("torch.distributed")
        self.dist.init_process_group(backend)
        self.rank: int = self.dist.get_rank()
        self.size: int = self.dist.get_world_size()
        self.group = self.dist.group.WORLD

    def new_group(self, backend: str) -> Gloo:
        other = copy.copy(self)
        other.group = self.dist.new_group(backend=backend)
        return other

    def barrier(self) -> None:
        self.dist.barrier(self.group)

    def reduce(self, tensor: torch.Tensor, name: str) -> None:
        self.dist.all_reduce(tensor, group=self.group)

    def reduce_many(self, tensors: list[torch.Tensor], names: list[str]) -> None:
        for work in [self.dist.all_reduce(t, group=self.group, async_op=True) for t in tensors]:
            work.wait()

    def broadcast_object(self, value: Any) -> Any:
        box = [value]
        self.dist.broadcast_object_list(box, src=0, group=self.group)
        return box[0]

    def close(self) -> None:
        self.dist.destroy_process_group()


Library = Union[HorovodInterface, Gloo]  # noqa: UP007 - Python 3.9 cannot evaluate `|`.
LIBRARIES: dict[str, Callable[[], Library]] = {
    "roundel": lambda: HorovodInterface("roundel.torch"),
    "horovod": lambda: HorovodInterface("horovod.torch"),
    "gloo": Gloo,
}


def samples(library: Library, count: int, seconds: float = cases.SECONDS_PER_CASE) -> Iterator[int]:
    """Yields the index of one warm-up sample and `count` more, or fewer if time runs out."""
    start = time.perf_counter()
    for sample in range(count + 1):
        in_time = time.perf_counter() - start < seconds
        if sample >= 2 and not library.broadcast_object(in_time):
            return
        yield sample


def time_reduction(library: Library, case: cases.Case) -> float:
    return time_in_turns(library, [library], case)[0]


def time_in_turns(job: Library, reducers: Sequence[Reducer], case: cases.Case) -> list[float]:
    """Returns each reducer's median seconds per call, without the warm-up sample."""
    pattern = (torch.arange(sum(case.counts)) % 251 + 1).float().split(list(case.counts))
    tensors = [piece.clone() for piece in pattern]
    names = [f"{case.label}/{index}" for index in range(len(tensors))]
    # The first call scales the pattern by 1 + 2 + ... + size, and each later call by size.
    growth = job.size * (job.size + 1) / 2 * job.size ** (case.calls - 1)
    times: list[list[float]] = [[] for _ in reducers]
    for _ in samples(job, case.samples, len(reducers) * cases.SECONDS_PER_CASE):
        for reducer, seconds in zip(reducers, times):
            for tensor, piece in zip(tensors, pattern):
                torch.mul(piece, job.rank + 1, out=tensor)
            job.barrier()
            for _ in range(case.calls):
                start = time.perf_counter()
                if len(tensors) == 1:
                    reducer.reduce(tensors[0], names[0])
                else:
                    reducer.reduce_many(tensors, names)
                seconds.append(time.perf_counter() - start)
            for name, tensor, piece in zip(names, tensors, pattern):
                if not torch.allclose(tensor, piece * growth, rtol=1e-5, atol=0):
                    raise SystemExit(f"wrong sum in {name} on rank {job.rank}")
    return [statistics.median(seconds[case.calls :]) for seconds in times]


def time_object(library: Library) -> float:
    seconds = []
    for sample in samples(library, cases.OBJECT_SAMPLES):
        for step in range(cases.OBJECT_CALLS):
            expected = {"epoch": sample, "step": step, "tags": ["train", "resnet"]}
            given = expected if library.rank == 0 else {}
            start = time.perf_counter()
            received = library.broadcast_object(given)
            seconds.append(time.perf_counter() - start)
            if received != expected:
                raise SystemExit(f"wrong object on rank {library.rank}: {received!r}")
    return statistics.median(seconds[cases.OBJECT_CALLS :])


def idle_cpu(library: Library) -> float:
    """Returns the share of one core that all threads of this process use while it sleeps."""
    library.barrier()
    start = time.process_time()
    time.sleep(cases.IDLE_SECONDS)
    return (time.process_time() - start) / cases.IDLE_SECONDS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=LIBRARIES)
    parser.add_argument("output", type=Path, help="folder for each rank's JSON file")
    parser.add_argument("--all-sizes", action="store_true", help="add the sizes for the plot")
    args = parser.parse_args()

    torch.set_num_threads(1)
    library = LIBRARIES[args.library]()
    results = {}

    def record(label: str, value: float) -> None:
        # Write after every case, so that the earlier results survive a crash.
        results[label] = value
        (args.output / f"{library.rank}.json").write_text(json.dumps(results))

    record(cases.OBJECT, time_object(library))
    record(cases.IDLE, idle_cpu(library))
    for case in cases.ALL_SIZES if args.all_sizes else cases.REDUCTIONS:
        record(case.label, time_reduction(library, case))
    library.barrier()
    library.close()


if __name__ == "__main__":
    main()
