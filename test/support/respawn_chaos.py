"""Injects random faults into a job with --respawn, and compares it with a job without faults.

All ranks must end with the same bits in both, in their weights, buffers and losses.
"""

import argparse
import collections
import random
import tempfile
import time
from pathlib import Path

import elastic_chaos as faults
from elastic_jobs import A, B, C, ElasticJob

PROGRAM = Path(__file__).with_name("respawn_training.py")
SIZE = 3


def start(flags, kind, steps, *folder, **variables):
    program = (PROGRAM, kind, str(steps), *folder)
    return ElasticJob(flags, program=program, ROUNDEL_DETERMINISTIC=1, **variables)


def final_states(job):
    """Returns the step and the state with which each rank has ended."""
    assert job.wait_for_end() == 0
    return {each["rank"]: (each["step"], each["state"]) for each in job.events("end")}


def without_faults(kind, steps, size):
    with start(f"-np {size} --respawn 0", kind, steps) as job:
        return final_states(job)


def kill_in_backward(job, victim, _):
    job.set_hook(victim, "backward")


def kill_in_commit(job, victim, _):
    job.set_hook(victim, "copy")


def kill_another_in_fetch(job, victim, other):
    job.set_hook(other, "fetch")
    faults.kill(job, victim, other)


FAULTS = (
    faults.kill,
    faults.freeze,
    faults.kill_host,
    faults.raise_error,
    faults.kill_another_in_init,
    kill_in_backward,
    kill_in_commit,
    kill_another_in_fetch,
)


def inject_faults(kind, seed, failures):
    """Returns how often each fault was injected, and the number of steps."""
    rng, counts = random.Random(seed), collections.Counter()
    flags = f"-np {SIZE} --respawn 1000 --spares 1 -H {A}:2,{B},{C}"
    with (
        tempfile.TemporaryDirectory() as folder,
        start(flags, kind, 0, folder, ROUNDEL_PEER_TIMEOUT=3) as job,
    ):
        # A rank that is lost together with its copy needs a commit on the disk.
        job.wait_for(lambda: any(Path(folder).glob("commit-*")))
        members = job.wait_for_members(SIZE)
        for _ in range(failures):
            fault, (victim, other) = rng.choice(FAULTS), rng.sample(members, 2)
            goal = job.events("commit")[-1]["step"] + rng.randrange(6)
            job.wait_for(lambda goal=goal: job.events("commit")[-1]["step"] >= goal)
            time.sleep(rng.uniform(0, 0.05))
            fault(job, victim, other)
            counts[fault.__name__] += 1
            counts["of rank 0"] += victim["rank"] == 0
            members = job.wait_for_members(SIZE, after=members)
        job.write("finish")
        found = final_states(job)
        steps = found[0][0]
        assert found == without_faults(kind, steps, SIZE)
        counts["back to the disk"] = job.output.count("RuntimeWarning: ranks")
    return counts, steps


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["horovod", "ddp", "fsdp", "zero"])
    parser.add_argument("--failures", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    counts, steps = inject_faults(args.kind, args.seed, args.failures)
    for fault, count in counts.most_common():
        print(f"{count:3} x {fault.replace('_', ' ')}")
    print(f"after {steps} steps, all ranks have the bits of a run without faults")


if __name__ == "__main__":
    main()
