"""A sampler that gives every sample to exactly one rank."""

from collections.abc import Iterator, Sized

import torch

from roundel._process_sets import ProcessSet, global_process_set, id_of


class ShardSampler(torch.utils.data.Sampler[int]):
    """Assigns the indices of `dataset` to the members round-robin, without padding or dropping.

    Shards may differ by one sample, and so ranks by one batch. End each training epoch with `join`,
    and combine metrics with `weighted_mean`. All ranks must pass the same `seed`.
    """

    def __init__(
        self,
        dataset: Sized,
        shuffle: bool = True,
        seed: int = 0,
        process_set: ProcessSet = global_process_set,
    ) -> None:
        id_of(process_set)
        self.dataset = dataset
        self.shuffle = shuffle
        self.seed = seed
        self.epoch = 0
        self._skip = 0
        self._member = process_set.rank() or 0
        self._members = len(process_set.ranks)

    def set_epoch(self, epoch: int, skip: int = 0) -> None:
        """Selects the epoch's order. To resume, `skip` the samples that all ranks used in total."""
        if skip < 0:
            raise ValueError(f"skip must be 0 or more, not {skip}")
        self.epoch, self._skip = epoch, skip

    def __len__(self) -> int:
        return len(self._positions())

    def __iter__(self) -> Iterator[int]:
        positions = self._positions()
        if not self.shuffle:
            return iter(positions)
        generator = torch.Generator().manual_seed(self.seed + self.epoch)
        order = torch.randperm(len(self.dataset), generator=generator, device="cpu")
        return iter(order[positions.start :: positions.step].tolist())

    def _positions(self) -> range:
        return range(self._skip + self._member, len(self.dataset), self._members)
