"""One rank of the torch.distributed benchmark, which compares Roundel's back end with Gloo."""

import argparse
import json
import statistics
import timeit
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import cases
import steps
from worker import Gloo, HorovodInterface, Library, time_object, time_reduction

WIDTH, LAYERS, VOCABULARY = 256, 4, 1024
BATCH_SHAPE = (4, 32)
BLOCKS = 20


class Transformer(nn.Module):
    """Classifies sequences of tokens. It has 13 MiB of weights."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True)
                for _ in range(LAYERS)
            )
        )
        self.head = nn.Linear(WIDTH, 10)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.head(self.layers(self.embedding(tokens)).mean(dim=1))
        return logits


def distribute(wrapper: str, group: dist.ProcessGroup) -> nn.Module:
    torch.manual_seed(0)
    model = Transformer()
    if wrapper == cases.DDP:
        ddp = nn.parallel.DistributedDataParallel(
            model, process_group=group, gradient_as_bucket_view=True
        )
        if dist.get_backend(group) == "fake":  # Its futures lack the result that DDP needs.
            ddp.register_comm_hook(None, noop_hook)
        return ddp
    mesh = DeviceMesh.from_group(group, "cpu")
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def local_weights(model: nn.Module) -> list[torch.Tensor]:
    return [each.to_local() if isinstance(each, DTensor) else each for each in model.parameters()]


def time_training(
    library: Library, wrapper: str, groups: dict[str, dist.ProcessGroup]
) -> dict[str, float]:
    models = {name: distribute(wrapper, group) for name, group in groups.items()}
    optimizers = {name: torch.optim.SGD(models[name].parameters(), 0.001, 0.9) for name in models}
    torch.manual_seed(library.rank)
    batch = torch.randint(VOCABULARY, BATCH_SHAPE)

    # Alternate the back ends, because the machine's speed drifts.
    seconds: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(BLOCKS):
        for name, model in models.items():
            seconds[name] += steps.time_steps(library, model, optimizers[name], batch)
    ours, gloo, alone = (local_weights(models[name]) for name in ("roundel", "gloo", cases.ALONE))
    torch.testing.assert_close(ours, gloo, rtol=0, atol=1e-6)
    if not all(weight.isfinite().all() for weight in alone):
        raise SystemExit(f"{wrapper} without communication has computed on NaNs")
    return {f"{name} {wrapper}": steps.lowest_decile(seconds[name]) for name in models}


def time_dispatch(fake: Gloo) -> float:
    """Returns the seconds that PyTorch itself spends on the calls for the 1,000 tensors."""
    tensors = [torch.zeros(count) for count in cases.MANY_TENSORS.counts]
    return statistics.median(timeit.repeat(lambda: fake.reduce_many(tensors, []), number=1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="folder for each rank's JSON file")
    parser.add_argument("--all-calls", action="store_true", help="not only the 1,000 tensors")
    args = parser.parse_args()

    torch.set_num_threads(1)
    ours = Gloo("roundel")
    gloo = ours.new_group("gloo")
    libraries: dict[str, Library] = {
        "roundel": ours,
        cases.ROUNDEL_TORCH: HorovodInterface("roundel.torch"),
        "gloo": gloo,
    }
    results = {}
    for case in cases.REDUCTIONS if args.all_calls else [cases.MANY_TENSORS]:
        for name, library in libraries.items():
            results[f"{name} {case.label}"] = time_reduction(library, case)
    for name, library in libraries.items():
        results[f"{name} {cases.OBJECT}"] = time_object(library)

    # PyTorch's "fake" back end returns at once, so its times are PyTorch's own costs.
    fake = ours.new_group("fake")
    results[f"{cases.ALONE} {cases.MANY_TENSORS.label}"] = time_dispatch(fake)
    groups = {"roundel": ours.group, "gloo": gloo.group, cases.ALONE: fake.group}
    for wrapper in (cases.DDP, cases.FSDP):
        results |= time_training(ours, wrapper, groups)

    (args.output / f"{ours.rank}.json").write_text(json.dumps(results))
    ours.barrier()
    libraries[cases.ROUNDEL_TORCH].close()
    ours.close()


if __name__ == "__main__":
    main()
