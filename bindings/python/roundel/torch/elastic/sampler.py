"""A sampler that can resume in the middle of an epoch, with a different number of ranks."""

import itertools
import math
import random
from collections.abc import Iterator, Mapping, Sized

import torch

from roundel import _info

__all__ = ["ElasticSampler"]


class ElasticSampler(torch.utils.data.Sampler[int]):
    """Assigns the samples that this epoch has not used yet to the ranks round-robin.

    Pass it to a `TorchState`. In a `DataLoader`, it pads the epoch with repeated samples so that
    all ranks get the same number. `batches` does not pad. All ranks must pass the same `seed`.
    """

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> None:
        self.dataset = dataset
        self.shuffle = shuffle
        self.seed = seed
        self.epoch = 0
        self.processed_num = 0
        """The number of samples that all ranks together have used in this epoch."""
        self._start = 0

    def set_epoch(self, epoch: int) -> None:
        """Starts `epoch`. Call it at the end of the previous epoch.

        A recovery reruns the start of an epoch, where this call would erase the progress.
        """
        self.load_state_dict({"epoch": epoch, "processed_num": 0})

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Marks the next `batch_size` samples of every rank as used."""
        self.processed_num += batch_size * _info.size()

    def batches(self, total: int) -> Iterator[tuple[list[int], int]]:
        """Splits the rest of the epoch into global batches of `total` samples.

        Yields:
            This rank's indices, possibly none, and the size of the global batch, which is then
            marked as used. The global batches do not depend on the number of ranks.
        """
        if total < 1:
            raise ValueError(f"a batch must have 1 sample or more, not {total}")
        order = self._order()
        while batch := order[self.processed_num : self.processed_num + total]:
            self.processed_num += len(batch)
            yield batch[_info.rank() :: _info.size()], len(batch)

    def reset(self) -> None:
        """Excludes the samples used so far from later iterations."""
        self._start = self.processed_num

    def state_dict(self) -> dict[str, int]:
        """Returns the epoch and the number of samples used in it."""
        return {"epoch": self.epoch, "processed_num": self.processed_num}

    def load_state_dict(self, state_dict: Mapping[str, int]) -> None:
        """Resumes from the position that `state_dict` returned."""
        self.epoch, self.processed_num = state_dict["epoch"], state_dict["processed_num"]
        self.reset()

    def __len__(self) -> int:
        return math.ceil(max(len(self.dataset) - self._start, 0) / _info.size())

    def __iter__(self) -> Iterator[int]:
        order = self._order()
        padded = itertools.chain(order[self._start :], itertools.cycle(order))
        return itertools.islice(padded, _info.rank(), len(self) * _info.size(), _info.size())

    def _order(self) -> list[int]:
        order = list(range(len(self.dataset)))
        if self.shuffle:
            random.Random(self.seed + self.epoch).shuffle(order)
        return order
