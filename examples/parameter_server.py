"""Trains on Fashion-MNIST with weights in the store: roundelrun -np 2 python parameter_server.py

Each worker reads the shared weights, computes a gradient and adds its step to them, at its own
pace. With --sync-replicas, workers average their gradients by allreduce instead.
"""

import argparse
from collections.abc import Callable

import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import fashion_mnist
import roundel.torch as hvd

Gradient = Callable[[torch.Tensor], torch.Tensor]


def learning_rate(args: argparse.Namespace, step: int) -> float:
    """Decays linearly to zero, so that stale gradients at the end do no harm."""
    return float(args.lr * (1 - step / args.steps))


def train_asynchronously(
    weights: torch.Tensor, gradient_at: Gradient, args: argparse.Namespace
) -> torch.Tensor:
    if hvd.rank() == 0:
        hvd.store.set("weights", weights)
    steps = 0
    while (step := hvd.store.add("global step", 1)) <= args.steps:
        gradient = gradient_at(hvd.store.get("weights"))
        hvd.store.add("weights", -learning_rate(args, step) * gradient)
        steps += 1
    print(f"took {steps} of the {args.steps} steps")
    hvd.barrier()
    return torch.as_tensor(hvd.store.get("weights"))


def train_synchronously(
    weights: torch.Tensor, gradient_at: Gradient, args: argparse.Namespace
) -> torch.Tensor:
    hvd.broadcast_(weights, root_rank=0, name="weights")
    for step in range(1, args.steps + 1):
        weights -= learning_rate(args, step) * hvd.allreduce(gradient_at(weights), name="gradient")
    return weights


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    fashion_mnist.add_arguments(parser)
    parser.add_argument("--sync-replicas", action="store_true")
    parser.add_argument("--steps", type=int, default=2000, help="total weight updates")
    parser.add_argument("--batch-size", type=int, default=100, help="for each worker")
    parser.add_argument("--lr", type=float, default=0.1)
    parser.add_argument("--max-cross-entropy", type=float, default=0.65, help="fail above this")
    args = parser.parse_args()

    hvd.init()
    train, validation = fashion_mnist.load(args.data, args.url)
    torch.manual_seed(hvd.rank())
    model = fashion_mnist.network()
    parameters = list(model.parameters())

    def gradient_at(weights: torch.Tensor) -> torch.Tensor:
        vector_to_parameters(weights, parameters)
        images, labels = train.batch(torch.randint(len(train.labels), (args.batch_size,)))
        loss = torch.nn.functional.cross_entropy(model(images), labels)
        return parameters_to_vector(torch.autograd.grad(loss, parameters))

    method = train_synchronously if args.sync_replicas else train_asynchronously
    weights = method(parameters_to_vector(parameters).detach(), gradient_at, args)
    vector_to_parameters(weights, parameters)

    accuracy, cross_entropy = fashion_mnist.evaluate(model, validation)
    if hvd.rank() == 0:
        print(f"validation accuracy {accuracy:.4f}, cross entropy {cross_entropy:.4f}")
    if not cross_entropy <= args.max_cross_entropy:
        raise SystemExit(f"cross entropy {cross_entropy:.4f} is above {args.max_cross_entropy}")


if __name__ == "__main__":
    main()
