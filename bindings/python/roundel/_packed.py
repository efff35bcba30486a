"""Sends Python objects from rank to rank, without copying the large arrays in them."""

import io
import pickle
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import cloudpickle
import numpy as np

from roundel import _info
from roundel._numpy_adapter import Array
from roundel._objects import arrays
from roundel._waiting import synchronize_all

Reducer: TypeAlias = Callable[[object], Any]
"""Like `Pickler.reducer_override`."""
_ByRank: TypeAlias = dict[int, list[Array]]

_MAX_COPIED_BYTES = 64 << 10


class Transfer(NamedTuple):
    handles: list[int]
    packed: list[Array]


def pack(value: object, reduce: Reducer) -> list[Array]:
    """Returns a pickle, followed by views of the large arrays that it refers to."""
    views: list[Array] = []

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, each: object) -> Any:
            reduced = reduce(each)
            return super().reducer_override(each) if reduced is NotImplemented else reduced

    def is_copied(buffer: pickle.PickleBuffer) -> bool:
        if (raw := buffer.raw()).nbytes <= _MAX_COPIED_BYTES:
            return True
        views.append(np.frombuffer(raw, np.uint8))
        return False

    file = io.BytesIO()
    Pickler(file, protocol=5, buffer_callback=is_copied).dump(value)
    return [np.frombuffer(file.getbuffer(), np.uint8), *views]


def unpack(packed: Sequence[Array]) -> Any:
    return pickle.loads(packed[0].data, buffers=packed[1:])


def start_transfers(
    name: str, outgoing: _ByRank, sources: Iterable[int]
) -> tuple[list[Transfer], dict[int, Transfer]]:
    """Waits only for the arrays' sizes. Returns the sends, and the receives by source."""
    sizes = {to: [each.size for each in packed] for to, packed in outgoing.items()}
    counts = {to: [len(each)] for to, each in sizes.items()}
    counts = _exchange(f"{name}.count", counts, dict.fromkeys(sources, 1))
    sizes = _exchange(f"{name}.sizes", sizes, {source: n for source, (n,) in counts.items()})
    incoming = {source: [np.empty(n, np.uint8) for n in each] for source, each in sizes.items()}
    return _start(f"{name}.bytes", outgoing, incoming)


def move(name: str, sources: dict[int, int], packed_for: Callable[[int], list[Array]]) -> Any:
    """`sources` maps receivers to senders. Returns what this rank has received, if anything."""
    rank = _info.rank()
    outgoing = {to: packed_for(to) for to, source in sources.items() if source == rank}
    received = _finish(*start_transfers(name, outgoing, [sources[rank]] if rank in sources else []))
    return unpack(received[sources[rank]]) if received else None


def _exchange(name: str, given: dict[int, list[int]], counts: dict[int, int]) -> dict[int, Any]:
    outgoing = {to: [np.array(numbers, np.int64)] for to, numbers in given.items()}
    incoming = {source: [np.empty(count, np.int64)] for source, count in counts.items()}
    received = _finish(*_start(name, outgoing, incoming))
    return {source: numbers.tolist() for source, (numbers,) in received.items()}


def _start(
    name: str, outgoing: _ByRank, incoming: _ByRank
) -> tuple[list[Transfer], dict[int, Transfer]]:
    def start(call: Callable[[Array, int, str], int], peer: int, packed: list[Array]) -> Transfer:
        return Transfer([call(each, peer, f"{name}.{i}") for i, each in enumerate(packed)], packed)

    sends = [start(arrays.send_async, *each) for each in outgoing.items()]
    return sends, {peer: start(arrays.recv_async, peer, incoming[peer]) for peer in incoming}


def _finish(sends: list[Transfer], receives: dict[int, Transfer]) -> _ByRank:
    synchronize_all(handle for each in (*sends, *receives.values()) for handle in each.handles)
    return {source: each.packed for source, each in receives.items()}
