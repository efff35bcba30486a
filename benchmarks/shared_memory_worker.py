"""One rank of the benchmark in which Roundel, DeepSpeed and Intel MPI take turns."""

import argparse
import importlib
import json
import os
from pathlib import Path

import torch

import cases
from worker import HorovodInterface, Reducer, time_in_turns


class DeepSpeed:
    """Drives DeepSpeed's shared-memory allreduce, which has only a blocking form."""

    def __init__(self, job: HorovodInterface) -> None:
        os.environ["LOCAL_SIZE"] = str(job.size)
        builder = importlib.import_module("deepspeed.ops.op_builder").ShareMemCommBuilder()
        builder.load(verbose=False).initialize(job.size, job.rank)
        # The overload itself, which saves PyTorch from choosing one in each call.
        self.all_reduce = torch.ops.deepspeed.inference_all_reduce_.default
        job.barrier()
        # DeepSpeed never removes its segments, and all ranks have mapped them by now.
        key = f"{os.getuid()}_{os.environ['MASTER_ADDR']}_{os.environ['MASTER_PORT']}"
        Path(f"/dev/shm/deepspeed_allreduce_buffer_{key}_{job.rank}").unlink(missing_ok=True)

    def reduce(self, tensor: torch.Tensor, name: str) -> None:
        self.all_reduce(tensor)

    def reduce_many(self, tensors: list[torch.Tensor], names: list[str]) -> None:
        for tensor in tensors:
            self.all_reduce(tensor)


class IntelMpi:
    """Drives Intel MPI through mpi4py, with blocking calls."""

    def __init__(self) -> None:
        mpi = importlib.import_module("mpi4py.MPI")
        if (vendor := mpi.get_vendor()[0]) != cases.INTEL_MPI:
            raise SystemExit(f"mpi4py has loaded {vendor}, not Intel MPI")
        self.all_reduce, self.in_place = mpi.COMM_WORLD.Allreduce, mpi.IN_PLACE

    def reduce(self, tensor: torch.Tensor, name: str) -> None:
        # mpi4py also takes the tensor itself, but through DLPack, which is slower.
        self.all_reduce(self.in_place, tensor.numpy())

    def reduce_many(self, tensors: list[torch.Tensor], names: list[str]) -> None:
        for tensor in tensors:
            self.all_reduce(self.in_place, tensor.numpy())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="folder for each rank's JSON file")
    args = parser.parse_args()

    torch.set_num_threads(1)
    job = HorovodInterface(cases.ROUNDEL_TORCH)
    reducers: dict[str, Reducer] = {
        cases.ROUNDEL_TORCH: job,
        cases.DEEPSPEED: DeepSpeed(job),
        cases.INTEL_MPI: IntelMpi(),
    }
    results = {}
    for case in cases.REDUCTIONS:
        times = time_in_turns(job, list(reducers.values()), case)
        for name, seconds in zip(reducers, times, strict=True):
            results[f"{name} {case.label}"] = seconds
    (args.output / f"{job.rank}.json").write_text(json.dumps(results))
    job.close()


if __name__ == "__main__":
    main()
