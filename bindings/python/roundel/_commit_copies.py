"""Keeps a copy of each rank's commits on another host, so that a replacement can resume exactly.

Only the part that differs by rank is copied, since any survivor has the replicated part.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from roundel import _info
from roundel._commit import Commit
from roundel._compat import zip_strict
from roundel._numpy_adapter import Array
from roundel._objects import allgather_object
from roundel._packed import Reducer, Transfer, move, pack, start_transfers, unpack
from roundel._waiting import poll, synchronize_all
from roundel.common.exceptions import HorovodInternalError


class _Key(NamedTuple):
    number: int
    rank: int
    size: int


class _Offer(NamedTuple):
    host: str
    commits: list[_Key]
    copies: list[_Key]


class CommitCopies:
    """All ranks must call the methods, unless they say otherwise."""

    def __init__(self, reduce: Reducer) -> None:
        self._reduce = reduce
        self._commits: dict[_Key, Commit] = {}
        self._copies: dict[_Key, list[Array]] = {}
        """Other ranks' own parts that have arrived whole."""
        self._sends: list[Transfer] = []
        self._receives: dict[_Key, Transfer] = {}
        self._offers: list[_Offer] = []
        self._keepers: list[int] = []

    def start_epoch(self) -> None:
        own = _Offer(os.environ["ROUNDEL_HOSTNAME"], [*self._commits], [*self._copies])
        self._offers = allgather_object(own, "elastic commits")
        self._keepers = choose_keepers([each.host for each in self._offers])

    def has_changed_size(self) -> bool:
        return all(key.size != _info.size() for each in self._offers for key in each.commits)

    def lost_ranks(self) -> list[int]:
        """Those whose part of the oldest commit no rank has."""
        numbers = {key.number for each in self._offers for key in each.commits}
        sources = self._sources_of(min(numbers))
        return [rank for rank in range(_info.size()) if rank not in sources]

    def fetch_whole(self) -> Commit | None:
        """Returns this rank's part of the latest commit of which all parts exist."""
        numbers = {key.number for each in self._offers for key in each.commits}
        whole = [each for each in numbers if len(self._sources_of(each)) == _info.size()]
        if not whole:
            return None
        number = max(whole)
        holders = [
            rank
            for rank, offer in enumerate(self._offers)
            if any(key.number == number for key in offer.commits)
        ]
        held = next((each for key, each in self._commits.items() if key.number == number), None)
        replicated = move(
            "elastic replicas",
            {r: holders[r % len(holders)] for r in range(_info.size()) if r not in holders},
            lambda _: pack(held and held.replicated, self._reduce),
        )
        own_key = _Key(number, _info.rank(), _info.size())
        moved = move(
            "elastic part",
            {r: s for r, s in self._sources_of(number).items() if r != s},
            lambda rank: self._packed_part(own_key._replace(rank=rank)),
        )
        own = moved or self._commits.get(own_key) or unpack(self._copies[own_key])
        return dataclasses.replace(own, replicated=held.replicated if held else replicated)

    def fetch_for_root(self) -> Commit | None:
        """If rank 0 has no commit, returns there the latest one of a rank that has."""
        if self._offers[0].commits:
            return None
        holder = next(rank for rank, offer in enumerate(self._offers) if offer.commits)
        commit: Commit | None = move(
            "elastic state",
            {0: holder},
            lambda _: pack(self._commits[max(self._commits)], self._reduce),
        )
        return commit and commit.for_another_rank()

    def keep(self, commit: Commit) -> None:
        """Local. Keeps a commit that the ranks have not agreed on, for `fetch_for_root` alone."""
        self._commits[_Key(commit.progress.number, rank=0, size=0)] = commit  # It fits no job.

    def add(self, commit: Commit) -> None:
        """Starts to copy the commit, and returns once the sizes have been exchanged."""
        key = _Key(commit.progress.number, _info.rank(), _info.size())
        self._commits[key] = commit
        if key.size == 1:
            return
        senders = [rank for rank, keeper in enumerate(self._keepers) if keeper == key.rank]
        outgoing = {self._keepers[key.rank]: self._packed_part(key)}
        sends, receives = start_transfers("elastic copy", outgoing, senders)
        self._sends = [*sends.values()]
        self._receives = {key._replace(rank=rank): each for rank, each in receives.items()}

    def finish(self) -> None:
        """Waits for this rank's transfers."""
        for key, transfer in list(self._receives.items()):
            del self._receives[key]
            synchronize_all(transfer.handles)
            self._copies[key] = transfer.packed
        while self._sends:
            synchronize_all(self._sends.pop().handles)

    def forget_all_but(self, number: int) -> None:
        """Local. Call it only once all ranks have finished copying that commit."""
        self._commits = {k: v for k, v in self._commits.items() if k.number == number}
        self._copies = {k: v for k, v in self._copies.items() if k.number == number}

    def leave_epoch(self) -> None:
        """Local. Keeps the copies that have arrived, and waits for none."""
        for key, transfer in self._receives.items():
            with contextlib.suppress(HorovodInternalError):
                if all(map(poll, transfer.handles)):
                    synchronize_all(transfer.handles)
                    self._copies[key] = transfer.packed
        self._sends, self._receives = [], {}

    def _sources_of(self, number: int) -> dict[int, int]:
        """Maps each rank to one that has its part of the commit, itself if possible."""
        sources: dict[int, int] = {}
        for holder, offer in enumerate(self._offers):
            for key in (*offer.commits, *offer.copies):
                if (key.number, key.size) == (number, _info.size()):
                    sources[key.rank] = (
                        holder if holder == key.rank else sources.get(key.rank, holder)
                    )
        return sources

    def _packed_part(self, key: _Key) -> list[Array]:
        if key not in self._commits:
            return self._copies[key]
        return pack(dataclasses.replace(self._commits[key], replicated={}), self._reduce)


def choose_keepers(hosts: Sequence[str]) -> list[int]:
    """Returns for each rank the one that keeps its copies: on the next host, if there are two."""
    ranks_by_host = defaultdict(list)
    for rank, host in enumerate(hosts):
        ranks_by_host[host].append(rank)
    groups = [*ranks_by_host.values()]
    if len(groups) == 1:
        groups = [[rank] for rank in groups[0]]
    keepers = [0] * len(hosts)
    for group, following in zip_strict(groups, groups[1:] + groups[:1]):
        for index, rank in enumerate(group):
            keepers[rank] = following[index % len(following)]
    return keepers
