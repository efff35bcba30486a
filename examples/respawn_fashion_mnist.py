r"""Trains on Fashion-MNIST with DDP or FSDP, and ends with the same weights whatever you kill.

    roundelrun -np 2 --respawn 10 --spares 1 python respawn_fashion_mnist.py --fsdp --folder commits

While it runs, kill a process whose id it prints. Or stop the whole job, and start it again.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import fashion_mnist
import roundel.torch as hvd


@hvd.elastic.run
def train(
    state: hvd.elastic.TorchState, data: fashion_mnist.Split, args: argparse.Namespace
) -> None:
    """Is called again after a failure, so it keeps all of its progress in `state`."""
    print(f"process {os.getpid()} is rank {hvd.rank()} from step {state.step}")
    for epoch in range(state.sampler.epoch, args.epochs):
        for indices, total in state.sampler.batches(args.batch_size):
            images, labels = data.batch(torch.tensor(indices, dtype=torch.long))
            state.optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(state.model(images), labels, reduction="sum")
            (loss * hvd.size() / total).backward()
            state.optimizer.step()
            state.step += 1
            state.loss += loss.item()  # It differs by rank, and survives too.
            if state.step % args.commit_every == 0:
                state.commit()

        mean = hvd.allreduce(state.loss, op=hvd.Sum) / len(data.labels)
        if hvd.rank() == 0:
            print(f"epoch {epoch + 1}: training loss {mean:.12f}")
        state.loss = 0.0
        state.sampler.set_epoch(epoch + 1)
        state.commit()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    fashion_mnist.add_arguments(parser)
    parser.add_argument("--fsdp", action="store_true", help="shard the model instead of using DDP")
    parser.add_argument("--folder", help="write every tenth commit there, and resume from it")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=128, help="over all ranks together")
    parser.add_argument("--commit-every", type=int, default=10, metavar="STEPS")
    args = parser.parse_args()

    # A spare gets as far as init_process_group, so do the slow setup first.
    data, _ = fashion_mnist.load(args.data, args.url)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Dropout(0.1), fashion_mnist.network())

    dist.init_process_group("roundel")
    hvd.init()
    torch.manual_seed(hvd.rank())
    wrapped: torch.nn.Module = model
    if args.fsdp:
        fully_shard(model, mesh=init_device_mesh("cpu", (hvd.size(),)))
    else:
        wrapped = DistributedDataParallel(model)
    optimizer = torch.optim.Adam(wrapped.parameters())
    sampler = hvd.elastic.ElasticSampler(data.labels)
    state = hvd.elastic.TorchState(wrapped, optimizer, sampler=sampler, step=0, loss=0.0)
    if args.folder:
        state.write_commits_to(args.folder, every=10)
    train(state, data, args)


if __name__ == "__main__":
    main()
