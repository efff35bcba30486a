"""Reads Fashion-MNIST and CIFAR-10 into NumPy arrays.

Fashion-MNIST is by Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando Research (MIT licence).
CIFAR-10 is by Alex Krizhevsky, Vinod Nair and Geoffrey Hinton.
"""

import argparse
import gzip
import math
import struct
import tempfile
import urllib.request
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

import roundel.numpy as hvd

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
DEFAULT_URL = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"
FILES = (
    "train-images-idx3-ubyte.gz",
    "train-labels-idx1-ubyte.gz",
    "t10k-images-idx3-ubyte.gz",
    "t10k-labels-idx1-ubyte.gz",
)
CIFAR_RECORD = 1 + 3 * 32 * 32
"""The bytes of one record: a label, then the red, green and blue channels."""

Bytes = npt.NDArray[np.uint8]


class Images(NamedTuple):
    pixels: Bytes
    """Indexed by image, row, column and channel."""
    labels: Bytes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data",
        type=Path,
        metavar="DIR",
        default=DEBIAN_FOLDER if DEBIAN_FOLDER.is_dir() else Path.home() / ".cache/fashion-mnist",
        help="the folder with the four .gz files, which are downloaded if missing (%(default)s)",
    )
    parser.add_argument("--url", default=DEFAULT_URL, help="where to download them from")


def load_fashion_mnist(folder: Path, url: str) -> tuple[Images, Images]:
    """Returns the training and test sets. All ranks call it, and one on each host downloads.

    Before `init`, every process downloads for itself, as a worker joining a running job must.
    """
    problem, is_alone = None, not hvd.is_initialized()
    if is_alone or hvd.local_rank() == 0:
        try:
            for name in FILES:
                if not (folder / name).exists():
                    _download(f"{url}/{name}", folder / name)
        except (OSError, ValueError) as error:
            problem = (
                f"cannot download Fashion-MNIST from {url} to {folder}: {error}. "
                "Install Debian's dataset-fashion-mnist, or pass --data DIR"
            )
    for each in filter(None, [problem] if is_alone else hvd.allgather_object(problem, "download")):
        raise SystemExit(each)

    try:
        train_images, train_labels, test_images, test_labels = (_read(folder / f) for f in FILES)
    except (OSError, ValueError) as error:
        raise SystemExit(f"cannot read Fashion-MNIST: {error}") from None
    return Images(train_images[..., None], train_labels), Images(
        test_images[..., None], test_labels
    )


def load_cifar10(folder: Path) -> tuple[Images, Images]:
    """Returns the training and test sets, from the files of the binary version."""
    try:
        train = _read_cifar([folder / f"data_batch_{number}.bin" for number in range(1, 6)])
        return train, _read_cifar([folder / "test_batch.bin"])
    except (OSError, ValueError) as error:
        raise SystemExit(f"cannot read CIFAR-10: {error}") from None


def _read_cifar(paths: list[Path]) -> Images:
    parts = []
    for path in paths:
        content = np.fromfile(path, np.uint8)
        if not len(content) or len(content) % CIFAR_RECORD or content[::CIFAR_RECORD].max() > 9:
            raise ValueError(f"{path} is not made of whole records with labels from 0 to 9")
        parts.append(content.reshape(-1, CIFAR_RECORD))
    records = np.concatenate(parts)
    return Images(records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), records[:, 0])


def _download(url: str, path: Path) -> None:
    """Writes the file atomically, so that several hosts can share the folder."""
    print(f"downloading {url}")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        partial = Path(scratch, path.name)
        with urllib.request.urlopen(url, timeout=60) as response:
            partial.write_bytes(response.read())
        _read(partial)
        partial.replace(path)


def _read(path: Path) -> Bytes:
    """Reads a gzipped IDX file of unsigned bytes."""
    try:
        content = bytearray(gzip.decompress(path.read_bytes()))
        magic, dimensions = struct.unpack_from(">3sB", content)
        shape = struct.unpack_from(f">{dimensions}I", content, 4)
    except (gzip.BadGzipFile, EOFError, zlib.error, struct.error) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    start = 4 + 4 * dimensions
    if magic != b"\0\0\x08" or len(content) != start + math.prod(shape):
        raise ValueError(f"{path} is not a whole IDX file of bytes")
    return np.frombuffer(content, np.uint8, offset=start).reshape(shape)
