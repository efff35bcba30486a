"""A small training run whose result does not depend on the number of ranks."""

import os
import socket

STEPS = 30


def model_and_optimizer():
    import torch

    torch.manual_seed(0)
    layers = torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1)
    model = torch.nn.Sequential(*layers).double()
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def take_step(model, optimizer, step, rank=0, size=1):
    import torch

    batch = torch.randn(12, 8, generator=torch.Generator().manual_seed(step)).double()[rank::size]
    optimizer.zero_grad()
    (model(batch) - batch.sum(1, keepdim=True).sin()).square().mean().backward()
    optimizer.step()


def weights_of(model):
    return [value for each in model.parameters() for value in each.flatten().tolist()]


def alone():
    model, optimizer = model_and_optimizer()
    for step in range(STEPS):
        take_step(model, optimizer, step)
    return weights_of(model)


def train():
    import horovod.torch as hvd

    hvd.init()
    model, optimizer = model_and_optimizer()
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    for step in range(STEPS):
        take_step(model, optimizer, step, hvd.rank(), hvd.size())
    return weights_of(model)


def describe_rank():
    """Returns the rank, local rank, host and visible GPUs, and a sum over all ranks."""
    import roundel.numpy as hvd

    hvd.init()
    for name in ("rank", "size", "local_rank", "local_size", "cross_rank", "cross_size"):
        assert os.environ[f"HOROVOD_{name.upper()}"] == str(getattr(hvd, name)())
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES")
    total = int(hvd.allreduce(hvd.rank(), op=hvd.Sum))
    return hvd.rank(), hvd.local_rank(), socket.gethostname(), gpus, total


def fail_on_last_rank(how):
    import roundel.numpy as hvd

    hvd.init()
    hvd.barrier()
    if hvd.rank() == hvd.size() - 1:
        if how == "kill":
            os.kill(os.getpid(), 9)
        if how == "kill parent":
            os.kill(os.getppid(), 9)
        else:
            raise KeyError("no such column")
    if hvd.rank() == 0:
        hvd.barrier()
    os.read(os.pipe()[0], 1)  # Only the driver can end this.


def error_of(function, *arguments, **keywords):
    try:
        function(*arguments, **keywords)
    except Exception as error:  # noqa: BLE001 - The test checks the type.
        return f"{type(error).__name__}: {error}"
    return "no error"
