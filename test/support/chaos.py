"""Kills or stops a random rank at a random moment, again and again, and checks what follows.

No survivor may hang or see a wrong result. Each must get a PeerError that names the victim, within
two seconds of a death. Nothing may be left behind.
"""

import argparse
import os
import random
import signal
import time
from pathlib import Path

import numpy as np

import roundel.numpy as hvd
from jobs import TRANSPORTS, Job, kept, state_of

PEER_TIMEOUT = 1.5


def one_operation(generator, step):
    members = generator.choice(kept["sets"])
    count = generator.choice([1, 1000, 400_000])
    kind = generator.randrange(6)
    if not members.included():
        return
    ranks, options = members.ranks, {"process_set": members}
    mine = np.full(count, step + hvd.rank(), np.int32)
    total = step * len(ranks) + sum(ranks)
    if kind == 0:
        handles = [hvd.allreduce_async(mine, op=hvd.Sum, **options) for _ in range(3)]
        assert all((hvd.synchronize(handle) == total).all() for handle in handles)
    elif kind == 1:
        assert (hvd.reducescatter(mine, op=hvd.Sum, **options) == total).all()
    elif kind == 2:
        assert (hvd.allgather(mine, **options) == np.repeat(ranks, count) + step).all()
    elif kind == 3:
        received = hvd.alltoall(np.tile(mine, len(ranks)), **options)
        assert (received == np.repeat(ranks, count) + step).all()
    elif kind == 4:
        assert (hvd.broadcast_(mine, ranks[-1], **options) == step + ranks[-1]).all()
    else:
        hvd.store.set(f"rank {hvd.rank()}", mine)
        assert (hvd.store.get(f"rank {hvd.rank()}") == mine).all()


def work(seed):
    try:
        kept["sets"] = [hvd.global_process_set]
        if hvd.size() > 2:
            kept["sets"] += [hvd.add_process_set(ranks) for ranks in ([0, 1], [1, hvd.size() - 1])]
        for step in range(10**9):
            one_operation(random.Random(f"{seed} {step}"), step)
    except hvd.PeerError as error:
        return error, time.monotonic()
    raise AssertionError("nothing happened")


def shared_files():
    """The files behind this process's shared, writable memory."""
    mappings = [line.split(maxsplit=5) for line in Path("/proc/self/maps").read_text().splitlines()]
    return {Path(fields[5]) for fields in mappings if fields[1] == "rw-s"}


def leftovers(job, address, files):
    processes = [pid for pid in job.pids.values() if state_of(pid)]
    sockets = [line for line in Path("/proc/net/unix").read_text().splitlines() if address in line]
    return processes + sockets + [file for file in files if file.exists()]


def inject_fault(seed, transport):
    """Returns the signal, and the seconds until the last survivor had its error."""
    generator = random.Random(seed)
    size = generator.randint(2, 4)
    victim = generator.randrange(size)
    blow = [signal.SIGKILL, signal.SIGSTOP][seed % 2]
    survivors = [rank for rank in range(size) if rank != victim]

    with Job(size, transport, ROUNDEL_PEER_TIMEOUT=PEER_TIMEOUT) as job:
        address = job.run(lambda: os.environ["ROUNDEL_RENDEZVOUS"])[0]
        files = set().union(*job.run(shared_files))
        job.start(work, seed)
        time.sleep(generator.uniform(0, 0.3))
        struck_at = time.monotonic()
        job.signal(victim, blow)
        outcomes = job.results(survivors)
        delay = max(failed_at for _, failed_at in outcomes) - struck_at
        for error, _ in outcomes:
            assert error.ranks == [victim], error
            assert ("died" if blow == signal.SIGKILL else "froze") in str(error), error
        assert blow == signal.SIGSTOP or delay < 2, f"the death took {delay} s to be reported"

        # The launcher alone must clear up, once a survivor fails as a real program would.
        job.start(lambda: os._exit(1), ranks=survivors[:1])
        assert job.finish() != 0
        assert not leftovers(job, address, files)
        assert f" rank {victim} (" in job.output.splitlines()[-1]
    return blow, delay


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0, help="of the first run")
    parser.add_argument("--transport", choices=TRANSPORTS, default="shm")
    args = parser.parse_args()

    delays = {}
    for seed in range(args.seed, args.seed + args.runs):
        print(f"seed {seed}", flush=True)
        blow, delay = inject_fault(seed, args.transport)
        delays.setdefault(blow, []).append(delay)
    for blow, seconds in delays.items():
        print(f"{blow.name}: {len(seconds)} runs, reported after {max(seconds):.3f} s at most")


if __name__ == "__main__":
    main()
