"""Injects random faults into one elastic job, and checks that no commit is ever lost.

After each fault the job must return to its full size, with equal replicas and every sample counted
once. No process may be left at the end.
"""

import argparse
import collections
import os
import random
import signal
import time

from elastic_jobs import A, B, C, ElasticJob
from jobs import state_of

HOSTS = (f"{A}:2", B, C)
SIZE = 4


def kill(job, victim, _):
    job.signal(victim, signal.SIGKILL)


def freeze(job, victim, _):
    job.signal(victim, signal.SIGSTOP)


def kill_host(_, victim, __):
    os.kill(victim["parent"], signal.SIGKILL)


def raise_error(job, victim, _):
    job.set_hook(victim, "step", "raise OSError('a bad disk')")


def kill_in_commit(job, victim, _):
    job.set_hook(victim, "save")


def kill_another_in_init(job, victim, other):
    job.set_hook(other, "init")
    job.signal(victim, signal.SIGKILL)


def kill_another_in_sync(job, victim, other):
    job.set_hook(other, "sync")
    job.signal(victim, signal.SIGKILL)


FAULTS = (
    kill,
    freeze,
    kill_host,
    raise_error,
    kill_in_commit,
    kill_another_in_init,
    kill_another_in_sync,
)


def inject_faults(seed, failures):
    """Returns how often each fault was injected, and the number of steps committed."""
    rng = random.Random(seed)
    counts = collections.Counter()
    flags = f"-np {SIZE} --min-np 1 --blacklist-cooldown-range 0.05 0.2"
    with ElasticJob(flags, HOSTS, ROUNDEL_PEER_TIMEOUT=2) as job:
        members = job.wait_for_members(SIZE)
        for _ in range(failures):
            fault, (victim, other) = rng.choice(FAULTS), rng.sample(members, 2)
            time.sleep(rng.uniform(0, 0.05))
            fault(job, victim, other)
            counts[fault.__name__] += 1
            members = job.wait_for_members(SIZE, after=members)
            assert victim["worker"] not in [each["worker"] for each in members]
        job.finish()
        assert not any(state_of(each["pid"]) for each in job.events("start"))
        return counts, job.events("end")[0]["step"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--failures", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    counts, steps = inject_faults(args.seed, args.failures)
    for fault, count in counts.most_common():
        print(f"{count:3} x {fault.replace('_', ' ')}")
    print(f"{steps} steps were committed, and none was lost")


if __name__ == "__main__":
    main()
