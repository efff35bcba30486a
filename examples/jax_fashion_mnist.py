"""Trains a 784-256-10 network on Fashion-MNIST: roundelrun -np 2 python jax_fashion_mnist.py"""

import argparse
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import image_files
import roundel.jax as hvd

Layers = list[dict[str, Any]]


def network(seed: int) -> Layers:
    shapes = [(784, 256), (256, 10)]
    keys = jax.random.split(jax.random.key(seed), len(shapes))
    draw = jax.nn.initializers.lecun_normal()
    return [
        {"weight": draw(key, shape), "bias": jnp.zeros(shape[1])}
        for key, shape in zip(keys, shapes)
    ]


def totals(layers: Layers, pixels: Any, labels: Any) -> tuple[Any, Any]:
    """Returns the summed cross entropy and the number of correct predictions."""
    hidden, last = layers
    features = jax.nn.gelu(pixels.reshape(-1, 784) / 255 @ hidden["weight"] + hidden["bias"])
    logits = features @ last["weight"] + last["bias"]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return losses.sum(), (logits.argmax(axis=1) == labels).sum()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    image_files.add_arguments(parser)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--steps", type=int, help="end each epoch after this many steps")
    parser.add_argument("--batch-size", type=int, default=128, help="over all ranks together")
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save", type=Path, metavar="FILE.npz", help="where to save the weights")
    args = parser.parse_args()

    hvd.init()
    train, test = image_files.load_fashion_mnist(args.data, args.url)
    seed = hvd.broadcast_seed(args.seed)
    layers = hvd.broadcast_parameters(network(seed), root_rank=0)
    optimizer = hvd.DistributedOptimizer(optax.adam(args.lr))
    state = optimizer.init(layers)
    shard = slice(hvd.rank(), None, hvd.size())

    def local_loss(layers: Layers, pixels: Any, labels: Any) -> Any:
        # Scaled so that averaging over ranks gives the batch's mean, even with uneven shards.
        return totals(layers, pixels[shard], labels[shard])[0] * hvd.size() / len(labels)

    def step(layers: Layers, state: Any, pixels: Any, labels: Any) -> tuple[Layers, Any]:
        gradients = jax.grad(local_loss)(layers, pixels, labels)
        updates, state = optimizer.update(gradients, state, layers)
        return optax.apply_updates(layers, updates), state

    def evaluate(layers: Layers, pixels: Any, labels: Any) -> Any:
        return hvd.allreduce(totals(layers, pixels, labels), name="test totals", op=hvd.Sum)

    step, evaluate = jax.jit(step), jax.jit(evaluate)
    for epoch in range(1, args.epochs + 1):
        # All ranks use the same shuffle, and each takes its shard of every batch.
        order = np.random.default_rng([seed, epoch]).permutation(len(train.labels))
        for start in range(0, len(order), args.batch_size)[: args.steps]:
            batch = order[start : start + args.batch_size]
            layers, state = step(layers, state, train.pixels[batch], train.labels[batch])
        sums = evaluate(layers, test.pixels[shard], test.labels[shard])
        cross_entropy, accuracy = (float(each) / len(test.labels) for each in sums)
        if hvd.rank() == 0:
            print(f"epoch {epoch}: test accuracy {accuracy:.4f}, cross entropy {cross_entropy:.4f}")

    hvd.check_replicas(layers)
    if args.save and hvd.rank() == 0:
        np.savez(args.save, *jax.tree.leaves(layers))


if __name__ == "__main__":
    main()
