"""One rank of `recovery.py`: trains with DDP until it is killed, and logs each step to a folder."""

import os
import sys
import time
from datetime import timedelta
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

GPU_SECONDS = 0.05
"""Each step sleeps this long, as a host does that waits for its GPU."""
LIBRARY, FOLDER = sys.argv[1], Path(sys.argv[2])


def take_step(model: torch.nn.Module, optimizer: Any) -> None:
    optimizer.zero_grad()
    time.sleep(GPU_SECONDS)
    labels = torch.randint(10, (64,))
    torch.nn.functional.cross_entropy(model(torch.rand(64, 784)), labels).backward()
    optimizer.step()


def log_step(rank: int, step: int) -> None:
    with (FOLDER / "steps").open("a") as file:
        file.write(f"{time.monotonic()} {os.getpid()} {rank} {step}\n")


def with_roundel(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
    import roundel.torch as hvd

    @hvd.elastic.run
    def train(state: hvd.elastic.TorchState) -> None:
        while True:
            take_step(state.model, optimizer)
            state.step += 1
            state.commit()
            log_step(hvd.rank(), state.step)

    dist.init_process_group("roundel")
    train(hvd.elastic.TorchState(DistributedDataParallel(model), optimizer, step=0))


def with_torchrun(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
    distributed: Any = dist
    store, rank, size = next(distributed.rendezvous("env://"))
    # The store outlives a restart, and Gloo would find the dead ranks' addresses in it.
    store = distributed.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=size)
    checkpoint, step = FOLDER / "checkpoint", 0
    if checkpoint.exists():
        weights, moments, step = torch.load(checkpoint)
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    replica = DistributedDataParallel(model)
    while True:
        take_step(replica, optimizer)
        step += 1
        if rank == 0:
            torch.save((model.state_dict(), optimizer.state_dict(), step), FOLDER / "partial")
            (FOLDER / "partial").replace(checkpoint)
        log_step(rank, step)


def with_torchft(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """Each rank is a replica group of its own, with a store of its own."""
    torchft, distributed = import_module("torchft"), import_module("torch.distributed")
    rank, timeout = int(os.environ["REPLICA"]), timedelta(seconds=5)

    def load(state: dict[str, Any]) -> None:
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    store = distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(timeout),
        load,
        lambda: {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
        min_replica_size=1,
        timeout=timeout,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        replica_id=f"replica{rank}",
        hostname="127.0.0.1",
    )

    def reduce(param: torch.Tensor) -> None:
        manager.allreduce(param.grad).wait()

    # In torchft 0.2.0, its own DDP wrapper fails an assertion when a peer dies.
    for param in model.parameters():
        param.register_post_accumulate_grad_hook(reduce)
    guarded = torchft.Optimizer(manager, optimizer)
    while True:
        before = manager.current_step()
        take_step(model, guarded)
        if manager.current_step() > before and manager.is_participating():
            log_step(rank, manager.current_step())


def main() -> None:
    layers = torch.nn.Linear(784, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10)
    model = torch.nn.Sequential(*layers)
    train = {"roundel": with_roundel, "torchrun": with_torchrun, "torchft": with_torchft}[LIBRARY]
    train(model, torch.optim.Adam(model.parameters()))


if __name__ == "__main__":
    main()
