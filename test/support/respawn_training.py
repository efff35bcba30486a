"""Trains with dropout, batch normalization and a shuffled loader, and prints a digest of the state.

usage: respawn_training.py horovod|ddp|fsdp|zero STEPS [FOLDER]

A test controls it as it does `elastic_counter.py`. With 0 steps, it trains until the file `finish`
exists. With a folder, it writes every fifth commit there.
"""

import hashlib
import random
import sys

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import roundel.torch as hvd
from elastic_counter import flag_is_set, print_event, run_hook
from roundel import _commit_copies, _native

BATCH = 4


def hook_before(owner, name, point):
    plain = getattr(owner, name)
    setattr(owner, name, lambda *arguments: run_hook(point) or plain(*arguments))


class BackwardHook(nn.Module):
    def forward(self, batch):
        batch.register_hook(lambda _: run_hook("backward"))
        return batch


def build(kind):
    torch.manual_seed(0)
    first = nn.Sequential(nn.Linear(8, 160), nn.BatchNorm1d(160), nn.Dropout(0.2))
    middle = nn.Sequential(BackwardHook(), nn.Linear(160, 640), nn.Tanh())
    model = nn.Sequential(first, middle, nn.Linear(640, 3))
    if kind == "horovod":
        optimizer = torch.optim.Adam(model.parameters())
        return model, hvd.DistributedOptimizer(optimizer, model.named_parameters())
    if kind == "fsdp":
        from torch.distributed.fsdp import fully_shard

        mesh = dist.device_mesh.init_device_mesh("cpu", (hvd.size(),))
        for module in first, middle, model:
            fully_shard(module, mesh=mesh)
        return model, torch.optim.Adam(model.parameters())
    model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.005)
    if kind == "zero":
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
    optimizer = torch.optim.Adam(model.parameters())
    hvd.guard_ddp(model, optimizer)
    return model, optimizer


def digest(tensors):
    parts = (each.to_local() if hasattr(each, "to_local") else each for each in tensors)
    return hashlib.sha1(b"".join(each.detach().numpy().tobytes() for each in parts)).hexdigest()


def take_step(state, inputs):
    state.optimizer.zero_grad()
    noise = random.random() + np.random.random()
    loss = nn.functional.cross_entropy(state.model(inputs + noise), inputs[:, :3].argmax(1))
    loss.backward()
    state.model.eval()
    run_hook("step")
    hvd.barrier()
    state.model.train()
    state.optimizer.step()
    state.scheduler.step()
    state.step, state.own_loss = state.step + 1, state.own_loss + loss.item()


@hvd.elastic.run
def train(state, loader, steps):
    print_event("start", step=state.step)
    while True:
        for inputs in loader:
            if state.step == steps > 0 or hvd.allreduce(int(flag_is_set("finish")), op=hvd.Max):
                weights, buffers = map(digest, (state.model.parameters(), state.model.buffers()))
                return print_event("end", step=state.step, state=[weights, buffers, state.own_loss])
            take_step(state, inputs)
            state.sampler.record_batch(0, BATCH)
            state.commit()
            print_event("commit", step=state.step)
            run_hook(f"commit{state.step}")
        state.sampler.set_epoch(state.sampler.epoch + 1)


def main(kind, steps, folder=None):
    hook_before(_native, "init", "init")
    hook_before(_commit_copies.CommitCopies, "add", "copy")
    hook_before(_commit_copies.CommitCopies, "fetch_whole", "fetch")
    if kind != "horovod":
        dist.init_process_group("roundel")
    hvd.init()
    model, optimizer = build(kind)
    samples = torch.randn(95, 8)
    for seed in torch.manual_seed, random.seed, np.random.seed:
        seed(hvd.rank())
    sampler = hvd.elastic.ElasticSampler(samples)
    loader = torch.utils.data.DataLoader(
        samples, BATCH, sampler=sampler, generator=torch.Generator()
    )
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    state = hvd.elastic.TorchState(
        model, optimizer, sampler=sampler, scheduler=scheduler, step=0, own_loss=0.0
    )
    if folder:
        state.write_commits_to(folder, every=5)
    train(state, loader, int(steps))


if __name__ == "__main__":
    main(*sys.argv[1:])
