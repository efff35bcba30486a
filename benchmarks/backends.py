"""One rank of the torch.distributed benchmark, which compares Roundel's back end with Gloo."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import cases
import steps
from worker import Gloo, time_object, time_reduction

BACKENDS = ("roundel", "gloo")


def time_calls(backend: str) -> dict[str, float]:
    library = Gloo(backend)
    results = {case.label: time_reduction(library, case) for case in cases.REDUCTIONS}
    results[cases.OBJECT] = time_object(library)
    return {f"{backend} {label}": seconds for label, seconds in results.items()}


def time_training() -> dict[str, float]:
    library = Gloo()
    trainers = {}
    for backend in BACKENDS:
        torch.manual_seed(0)
        layers, shape = steps.perceptron()
        model = torch.nn.parallel.DistributedDataParallel(
            layers, process_group=dist.new_group(backend=backend), gradient_as_bucket_view=True
        )
        trainers[backend] = (model, torch.optim.SGD(model.parameters(), 0.001, 0.9))
    torch.manual_seed(library.rank)
    batch = torch.randn(shape)

    # Alternate the back ends, because the machine's speed drifts.
    seconds: dict[str, list[float]] = {backend: [] for backend in BACKENDS}
    for _ in range(steps.BLOCKS):
        for backend, (model, optimizer) in trainers.items():
            seconds[backend] += steps.time_steps(library, model, optimizer, batch)
    ours, gloo = (model.state_dict() for model, _ in trainers.values())
    torch.testing.assert_close(ours, gloo, rtol=0, atol=1e-6)
    return {
        f"{backend} {cases.DDP_STEP}": steps.lowest_decile(seconds[backend]) for backend in BACKENDS
    }


def main() -> None:
    torch.set_num_threads(1)
    subject, folder = sys.argv[1:]
    results = time_calls(subject) if subject in BACKENDS else time_training()
    Path(folder, f"{dist.get_rank()}.json").write_text(json.dumps(results))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
