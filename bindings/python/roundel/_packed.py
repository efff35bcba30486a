"""Sends Python objects from rank to rank, without copying the large arrays in them."""

import io
import pickle
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from typing_extensions import TypeAlias

from roundel import _info
from roundel._numpy_adapter import Array
from roundel._objects import arrays
from roundel._pickling import Pickler
from roundel._waiting import synchronize_all

Reducer: TypeAlias = Callable[[object], Any]
"""Like `Pickler.reducer_override`."""
_ByRank: TypeAlias = dict[int, list[Array]]

_MAX_COPIED_BYTES = 64 << 10


class Transfer(NamedTuple):
    handles: list[int]
    packed: list[Array]


_Started: TypeAlias = tuple[dict[int, Transfer], dict[int, Transfer]]
"""The sends and the receives, by peer."""


def pack(value: object, reduce: Reducer) -> list[Array]:
    """Returns a pickle, followed by views of the large arrays that it refers to."""
    views: list[Array] = []

    class WithTensors(Pickler):
        def reducer_override(self, each: object) -> Any:
            reduced = reduce(each)
            return super().reducer_override(each) if reduced is NotImplemented else reduced

    def is_copied(buffer: pickle.PickleBuffer) -> bool:
        if (raw := buffer.raw()).nbytes <= _MAX_COPIED_BYTES:
            return True
        views.append(np.frombuffer(raw, np.uint8))
        return False

    file = io.BytesIO()
    WithTensors(file, protocol=5, buffer_callback=is_copied).dump(value)
    return [np.frombuffer(file.getbuffer(), np.uint8), *views]


def unpack(packed: Sequence[Array]) -> Any:
    return pickle.loads(packed[0].data, buffers=packed[1:])


def start_transfers(name: str, outgoing: _ByRank, sources: Iterable[int]) -> _Started:
    """Waits only for the arrays' sizes."""
    sizes = {to: [each.size for each in packed] for to, packed in outgoing.items()}
    counts = {to: [len(each)] for to, each in sizes.items()}
    counts = _exchange(f"{name}.count", counts, dict.fromkeys(sources, 1))
    sizes = _exchange(f"{name}.sizes", sizes, {source: n for source, (n,) in counts.items()})
    incoming = {source: [np.empty(n, np.uint8) for n in each] for source, each in sizes.items()}
    return _start(name, outgoing, incoming)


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


def _start(name: str, outgoing: _ByRank, incoming: _ByRank) -> _Started:
    receives = _start_each(arrays.recv_async, name, incoming)
    return _start_each(arrays.send_async, name, outgoing), receives


def _start_each(
    call: Callable[[Array, int, str], int], name: str, by_peer: _ByRank
) -> dict[int, Transfer]:
    return {
        peer: Transfer([call(each, peer, f"{name}.{i}") for i, each in enumerate(packed)], packed)
        for peer, packed in by_peer.items()
    }


def _finish(sends: dict[int, Transfer], receives: dict[int, Transfer]) -> _ByRank:
    transfers = (*sends.values(), *receives.values())
    synchronize_all(handle for each in transfers for handle in each.handles)
    return {source: each.packed for source, each in receives.items()}
