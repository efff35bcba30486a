"""One rank of `recovery.py`. It writes the times of the kill and of the next step to a folder."""

import os
import signal
import sys
import time
from pathlib import Path
from typing import Any

import torch

STEPS_BEFORE_KILL = 20
FOLDER = Path(sys.argv[1])


def take_step(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
    optimizer.zero_grad()
    labels = torch.randint(10, (64,))
    torch.nn.functional.cross_entropy(model(torch.rand(64, 784)), labels).backward()
    optimizer.step()


def record_time(name: str) -> None:
    (FOLDER / name).write_text(str(time.monotonic()))


def die_if_due(rank: int, step: int) -> None:
    if rank == 0 and step == STEPS_BEFORE_KILL and not (FOLDER / "killed").exists():
        record_time("killed")
        os.kill(os.getpid(), signal.SIGKILL)


def under_roundelrun(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
    import roundel.torch as hvd

    @hvd.elastic.run
    def train(state: hvd.elastic.TorchState) -> None:
        while state.step <= STEPS_BEFORE_KILL:
            die_if_due(hvd.rank(), state.step)
            take_step(model, state.optimizer)
            state.step += 1
            state.commit()
        record_time(f"stepped.{hvd.rank()}")

    hvd.init()
    train(hvd.elastic.TorchState(model, hvd.DistributedOptimizer(optimizer), step=0))


def under_torchrun(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
    distributed: Any = torch.distributed
    store, rank, size = next(distributed.rendezvous("env://"))
    # The store outlives a restart, and Gloo would find the dead ranks' addresses in it.
    store = distributed.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=size)
    checkpoint, first = FOLDER / "checkpoint", 0
    if checkpoint.exists():
        weights, moments, first = torch.load(checkpoint)
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    replica = torch.nn.parallel.DistributedDataParallel(model)
    for step in range(first, STEPS_BEFORE_KILL + 1):
        die_if_due(rank, step)
        take_step(replica, optimizer)
        if rank == 0 and step < STEPS_BEFORE_KILL:
            torch.save((model.state_dict(), optimizer.state_dict(), step + 1), checkpoint)
    record_time(f"stepped.{rank}")
    distributed.destroy_process_group()


def main() -> None:
    layers = torch.nn.Linear(784, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10)
    model = torch.nn.Sequential(*layers)
    train = under_roundelrun if "ROUNDEL_ELASTIC" in os.environ else under_torchrun
    train(model, torch.optim.Adam(model.parameters()))


if __name__ == "__main__":
    main()
