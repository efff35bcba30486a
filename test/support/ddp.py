"""A DistributedDataParallel script that knows nothing of Roundel but its name.

usage: ddp.py FOLDER launched|spawn BACKEND...
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

if torch.__version__ < "2.14":
    import roundel.torch  # noqa: F401 - these versions do not find the back end alone.

GROUPS = []


def train(rank, hook=None, **options):
    torch.manual_seed(rank)
    layers = nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.Tanh(), nn.Linear(64, 3))
    if options.get("find_unused_parameters"):
        layers.unused = nn.Parameter(torch.ones(1))
    model = nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=0.001, **options)
    if hook:
        model.register_comm_hook(None, hook)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    with model.join():
        for _ in range(8 + rank):
            batch = torch.randn(16, 8)
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch), batch[:, :3].argmax(1)).backward()
            optimizer.step()
    return layers.state_dict()


def main(rank, folder, backends, init_method):
    torch.set_num_threads(1)  # The launchers' defaults differ, and with them the rounding.
    # Kept open, or a rank might connect just as rank 0 closes the store of the previous back end.
    _store = init_method or next(dist.rendezvous("env://"))
    for backend in backends:
        if init_method:
            dist.init_process_group(backend, init_method, rank=rank, world_size=2)
        else:
            dist.init_process_group(backend)
        # PyTorch 2.1 can deadlock if it frees Gloo's group right after an operation.
        GROUPS.append(dist.group.WORLD)
        results = {
            "plain": train(rank),
            "unused": train(rank, find_unused_parameters=True, gradient_as_bucket_view=True),
            "hook": train(rank, fp16_compress_hook),
        }
        torch.save(results, Path(folder, f"{backend}-{dist.get_rank()}.pt"))
        if backend != backends[-1] or not init_method:  # Some scripts just exit.
            dist.destroy_process_group()


if __name__ == "__main__":
    folder, how, *backends = sys.argv[1:]
    if how == "spawn":
        torch.multiprocessing.spawn(main, (folder, backends, f"file://{folder}/store"), nprocs=2)
    else:
        main(int(os.environ["LOCAL_RANK"]), folder, backends, None)
