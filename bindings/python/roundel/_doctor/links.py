"""Times an allreduce between each host and the next."""

from __future__ import annotations

import os
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from roundel import _info, _job, _objects, _process_sets, _waiting
from roundel._native import Max, Sum
from roundel._objects import arrays
from roundel._process_sets import ProcessSet

_LATENCY_CALLS = 15
_BANDWIDTH_CALLS = 3
_SIZES = (1 << 18, 1 << 20, 1 << 22, 1 << 24)
_ENOUGH_SECONDS = 0.05
"""A size that takes this long is the last, so that a slow link does not take minutes."""


@dataclass
class Link:
    hosts: list[str]
    latency: float
    """The seconds that an allreduce of 4 bytes takes."""
    bits_per_second: float
    """What a large allreduce moves in each direction."""
    interfaces: list[str | None]
    """The interface that carried the data at each end. None for shared memory and for RDMA."""


def _bytes_sent() -> dict[str, int]:
    rows = (line.partition(":") for line in Path("/proc/net/dev").read_text().splitlines()[2:])
    return {name.strip(): int(counters.split()[8]) for name, _, counters in rows}


def _time_calls(pair: ProcessSet, size: int, calls: int) -> list[float]:
    """Returns the slower member's seconds for each call, which are the same on both."""
    values = np.empty(size // 4, np.float32)
    seconds = []
    # The first call may connect the two, and touches new memory.
    for _ in range(calls + 1):
        values.fill(_info.rank() + 1)
        _waiting.barrier(pair)
        start = time.perf_counter()
        arrays.allreduce_(values, op=Sum, process_set=pair)
        seconds.append(time.perf_counter() - start)
        if (values != sum(pair.ranks) + 2).any():
            raise SystemExit(f"an allreduce of {size} bytes on ranks {pair.ranks} was wrong")
    return list(map(float, arrays.allreduce(np.array(seconds[1:]), op=Max, process_set=pair)))


def _measure(pair: ProcessSet, hosts: list[str]) -> Link:
    latency = statistics.median(_time_calls(pair, 4, _LATENCY_CALLS))
    rates = []
    for size in _SIZES:
        before = _bytes_sent()
        seconds = min(_time_calls(pair, size, _BANDWIDTH_CALLS))
        rates.append(8 * size / seconds)
        if seconds > _ENOUGH_SECONDS:
            break
    # The counters show the route that the transport took, which need not be the one expected.
    sent = {name: count - before.get(name, 0) for name, count in _bytes_sent().items()}
    busiest = max(sent, key=sent.__getitem__)
    interface = busiest if sent[busiest] >= size else None
    # The last rate is the true one, because a rate limiter lets a short burst through.
    return Link(hosts, latency, rates[-1], _objects.allgather_object(interface, None, pair))


def measure_links() -> list[Link]:
    """Runs on all ranks. One pair measures at a time, so that none slows another down."""
    _job.init()
    hosts = _objects.allgather_object(os.environ["ROUNDEL_HOSTNAME"])
    # A machine that was listed under two names has two ranks. A single host tests itself.
    ring = sorted(set(map(hosts.index, hosts))) if len(set(hosts)) > 1 else [0, 1]
    links = []
    for index in range(len(ring) if len(ring) > 2 else 1):
        ranks = sorted([ring[index], ring[(index + 1) % len(ring)]])
        is_whole_job = len(hosts) == 2
        pair = (
            _process_sets.global_process_set
            if is_whole_job
            else _process_sets.add_process_set(ranks)
        )
        if _info.rank() in ranks:
            link = _measure(pair, [hosts[rank] for rank in ranks])
            if _info.rank() == ring[index]:
                links.append(link)
        _waiting.barrier()
    return [link for each in _objects.allgather_object(links) for link in each]
