"""Trains a MobileNet on Fashion-MNIST or CIFAR-10: roundelrun -np 2 python tensorflow_mobilenet.py

The network is that of Howard et al. (2017), with two fewer downsampling steps for small images.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

import image_files
import roundel.tensorflow as hvd

CHIEF = 0
BLOCKS = [(64, 1), (128, 1), (128, 1), (256, 2), (256, 1), (512, 2), *[(512, 1)] * 5]
BLOCKS += [(1024, 2), (1024, 1)]
"""The channels and the stride of each depthwise separable convolution."""


def mobilenet(shape: tuple[int, ...], width: float) -> Any:
    layers = tf.keras.layers

    def activated(layer: Any) -> list[Any]:
        return [layer, layers.BatchNormalization(momentum=0.9), layers.ReLU(6)]

    common = {"padding": "same", "use_bias": False}
    stack = activated(layers.Conv2D(max(8, int(32 * width)), 3, **common))
    for channels, stride in BLOCKS:
        stack += activated(layers.DepthwiseConv2D(3, stride, **common))
        stack += activated(layers.Conv2D(max(8, int(channels * width)), 1, **common))
    head = [layers.GlobalAveragePooling2D(), layers.Dense(10)]
    return tf.keras.Sequential([tf.keras.Input(shape), layers.Rescaling(1 / 255), *stack, *head])


def accuracy(model: Any, test: image_files.Images) -> float:
    """Returns the accuracy over all test images. Each rank evaluates a shard."""
    pixels, labels = (each[hvd.rank() :: hvd.size()] for each in test)
    predictions = model.predict(pixels, batch_size=250, verbose=0).argmax(axis=1)
    return float(hvd.weighted_mean(np.mean(predictions == labels), len(labels), name="accuracy"))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    image_files.add_arguments(parser)
    parser.add_argument("--cifar10", type=Path, metavar="DIR", help="use its binary files instead")
    parser.add_argument("--width", type=float, default=0.25, help="scales the channels")
    parser.add_argument("--steps", type=int, default=1000, help="the global step to stop at")
    parser.add_argument("--batch-size", type=int, default=32, help="on each rank")
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--every", type=int, default=250, help="steps between validations")
    parser.add_argument("--checkpoints", metavar="DIR", help="where the chief resumes and saves")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    hvd.init()
    if args.cifar10:
        train, test = image_files.load_cifar10(args.cifar10)
    else:
        train, test = image_files.load_fashion_mnist(args.data, args.url)

    tf.keras.utils.set_random_seed(hvd.rank())
    model = mobilenet(train.pixels.shape[1:], args.width)
    optimizer = tf.keras.optimizers.Adam(args.lr)
    optimizer.build(model.trainable_variables)
    global_step = tf.Variable(0, dtype=tf.int64)

    manager = None
    if hvd.rank() == CHIEF and args.checkpoints:
        state = tf.train.Checkpoint(model=model, optimizer=optimizer, global_step=global_step)
        manager = tf.train.CheckpointManager(state, args.checkpoints, max_to_keep=2)
        if manager.restore_or_initialize():
            print(f"resuming after step {int(global_step)}")
    hvd.broadcast_variables([*model.weights, *optimizer.variables, global_step], CHIEF)

    def step(pixels: Any, labels: Any) -> None:
        with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
            logits = model(tf.cast(pixels, tf.float32), training=True)
            labels = tf.cast(labels, tf.int32)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
        gradients = tape.gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables))
        global_step.assign_add(1)

    traced_step = tf.function(step, autograph=False)
    for number in range(int(global_step) + 1, args.steps + 1):
        # Seeded by the step, so that a resumed job draws the same batches as an uninterrupted one.
        random = np.random.default_rng([number, hvd.rank()])
        batch = random.integers(len(train.labels), size=args.batch_size)
        traced_step(train.pixels[batch], train.labels[batch])
        if number % args.every == 0 or number == args.steps:
            # Batch norm statistics differ by rank, so evaluate with those that the chief saves.
            hvd.broadcast_variables(model.non_trainable_weights, CHIEF)
            score = accuracy(model, test)
            if manager:
                manager.save(global_step)
            if hvd.rank() == CHIEF:
                print(f"step {int(global_step)}: validation accuracy {score:.4f}")


if __name__ == "__main__":
    main()
