r"""Trains on Fashion-MNIST while hosts come and go. To try it on one machine:

    printf '127.0.0.2\n127.0.0.3\n' > hosts
    roundelrun -np 2 --min-np 1 --host-discovery-script 'cat hosts' python elastic_fashion_mnist.py

While it runs, add 127.0.0.4 to the file, remove a line, or kill a process whose id it prints.
"""

import argparse
import os

import torch

import fashion_mnist
import roundel.torch as hvd


@hvd.elastic.run
def train(
    state: hvd.elastic.TorchState,
    data: fashion_mnist.Split,
    test: fashion_mnist.Split,
    args: argparse.Namespace,
) -> None:
    """Is called again whenever the ranks change, so it keeps all of its progress in `state`."""
    print(f"process {os.getpid()} is rank {hvd.rank()} of {hvd.size()} from step {state.step}")
    for epoch in range(state.sampler.epoch, args.epochs):
        for indices, total in state.sampler.batches(args.batch_size):
            images, labels = data.batch(torch.tensor(indices, dtype=torch.long))
            state.optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(state.model(images), labels, reduction="sum")
            # Scaled so that averaging over any number of ranks gives the mean over the batch.
            (loss * hvd.size() / total).backward()
            state.optimizer.step()
            state.step += 1
            if state.step % args.commit_every == 0:
                state.commit()

        accuracy, entropy = fashion_mnist.evaluate(state.model, test)
        if hvd.rank() == 0:
            print(f"epoch {epoch + 1}: test accuracy {accuracy:.4f}, cross entropy {entropy:.4f}")
        state.sampler.set_epoch(epoch + 1)
        state.commit()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    fashion_mnist.add_arguments(parser)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=128, help="over all ranks together")
    parser.add_argument("--commit-every", type=int, default=10, metavar="STEPS")
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    # Do the slow setup before init, because after init the other ranks wait for this one.
    data, test = fashion_mnist.load(args.data, args.url)
    torch.manual_seed(args.seed)
    model = fashion_mnist.network()
    adam = torch.optim.Adam(model.parameters(), lr=args.lr)

    hvd.init()
    state = hvd.elastic.TorchState(
        model,
        hvd.DistributedOptimizer(adam, model.named_parameters()),
        sampler=hvd.elastic.ElasticSampler(data.labels, seed=args.seed),
        step=0,
    )
    train(state, data, test, args)


if __name__ == "__main__":
    main()
