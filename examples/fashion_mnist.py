"""Code shared by the PyTorch examples: Fashion-MNIST as tensors, a small network, evaluation."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import torch

import image_files
import roundel.torch as hvd
from image_files import add_arguments as add_arguments


class Split(NamedTuple):
    pixels: torch.Tensor
    """One row of 784 bytes for each image."""
    labels: torch.Tensor

    def batch(self, indices: torch.Tensor | slice) -> tuple[torch.Tensor, torch.Tensor]:
        return self.pixels[indices] / 255, self.labels[indices].long()


def load(folder: Path, url: str) -> tuple[Split, Split]:
    """Returns the training and test sets. All ranks call it, and one on each host downloads."""
    train, test = (
        Split(torch.from_numpy(pixels).flatten(1), torch.from_numpy(labels))
        for pixels, labels in image_files.load_fashion_mnist(folder, url)
    )
    return train, test


def network() -> torch.nn.Module:
    return torch.nn.Sequential(torch.nn.Linear(784, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10))


@torch.no_grad()
def evaluate(model: torch.nn.Module, test: Split) -> tuple[float, float]:
    """Returns accuracy and cross entropy. Each rank evaluates a shard of the images."""
    images, labels = test.batch(slice(hvd.rank(), None, hvd.size()))
    logits = model(images)
    correct = (logits.argmax(dim=1) == labels).sum()
    loss = torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
    totals = hvd.allreduce(torch.stack([correct, loss]), name="test totals", op=hvd.Sum)
    accuracy, cross_entropy = (totals / len(test.labels)).tolist()
    return accuracy, cross_entropy
