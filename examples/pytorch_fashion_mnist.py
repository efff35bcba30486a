"""Trains a 784-256-10 network on Fashion-MNIST: roundelrun -np 2 python pytorch_fashion_mnist.py"""

import argparse
import math
from typing import Any

import torch
from tqdm import tqdm

import fashion_mnist
import roundel.torch as hvd


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    fashion_mnist.add_arguments(parser)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=128, help="over all ranks together")
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--checkpoint", help="a file to resume from and to save progress to")
    args = parser.parse_args()

    hvd.init()
    train, test = fashion_mnist.load(args.data, args.url)
    seed = hvd.broadcast_seed(args.seed)
    torch.manual_seed(seed)
    model = fashion_mnist.network()
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    optimizer = hvd.DistributedOptimizer(
        torch.optim.Adam(model.parameters(), lr=args.lr), model.named_parameters()
    )

    state: dict[str, Any] = {"model": model, "optimizer": optimizer}
    saved = hvd.load_checkpoint(args.checkpoint, **state) if args.checkpoint else None
    step = saved["step"] if saved else 0
    if saved and hvd.rank() == 0:
        print(f"resuming after step {step}")

    steps_per_epoch = math.ceil(len(train.labels) / args.batch_size)
    for epoch in range(step // steps_per_epoch + 1, args.epochs + 1):
        # All ranks use the same shuffle, and each takes its shard of every batch.
        generator = torch.Generator().manual_seed(seed + epoch)
        order = torch.randperm(len(train.labels), generator=generator)
        batches = order.split(args.batch_size)[step % steps_per_epoch :]
        for batch in tqdm(batches, desc=f"epoch {epoch}", ncols=66, disable=hvd.rank() != 0):
            images, labels = train.batch(batch[hvd.rank() :: hvd.size()])
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(images), labels, reduction="sum")
            # Scaled so that averaging over ranks gives the batch's mean, even with uneven shards.
            (loss * hvd.size() / len(batch)).backward()
            optimizer.step()
            step += 1
            if args.checkpoint and (step % 100 == 0 or step % steps_per_epoch == 0):
                hvd.save_checkpoint(args.checkpoint, step=step, **state)
        accuracy, cross_entropy = fashion_mnist.evaluate(model, test)
        if hvd.rank() == 0:
            print(f"epoch {epoch}: test accuracy {accuracy:.4f}, cross entropy {cross_entropy:.4f}")


if __name__ == "__main__":
    main()
