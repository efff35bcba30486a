"""An elastic program whose state shows whether every sample has been counted exactly once.

A test controls it through files in CONTROL_FOLDER. Training returns once the file `finish` exists.
When a worker reaches a hook point and finds a file POINT.WORKER, it deletes the file and runs the
code in it.
"""

import hashlib
import json
import os
import sys
import time
from pathlib import Path

import numpy as np

import roundel.numpy as hvd
from roundel import _native
from roundel.common import elastic

BATCH = 12


def print_event(event, **facts):
    place = {
        "epoch": int(os.environ["ROUNDEL_ELASTIC_EPOCH"]),
        "worker": int(os.environ["ROUNDEL_WORKER"]),
        "rank": hvd.rank(),
        "size": hvd.size(),
        "local_rank": hvd.local_rank(),
        "host": os.environ["ROUNDEL_HOSTNAME"],
        "pid": os.getpid(),
        "parent": os.getppid(),
    }
    print(json.dumps({"event": event, **place, **facts}))


def flag_is_set(name):
    return Path(os.environ["CONTROL_FOLDER"], name).exists()


def run_hook(point):
    hook = Path(os.environ["CONTROL_FOLDER"], f"{point}.{os.environ['ROUNDEL_WORKER']}")
    if hook.exists():
        code = hook.read_text()
        hook.unlink()
        exec(code)


class CounterState(elastic.ObjectState):
    """Syncs in two parts, so that a test can inject a failure between them."""

    def save(self):
        run_hook("save")
        super().save()

    def sync(self):
        self.step = hvd.broadcast_object(self.step)
        run_hook("sync")
        super().sync()


@elastic.run
def count(state):
    assert state.samples == list(range(state.step * BATCH))
    print_event("start", step=state.step, digest=hashlib.sha1(state.weights).hexdigest())
    while not hvd.allreduce(int(flag_is_set("finish")), op=hvd.Max):
        own = np.arange(BATCH)[hvd.rank() :: hvd.size()] + state.step * BATCH
        state.samples += sorted(hvd.allgather(own).tolist())
        run_hook("step")
        state.weights += hvd.allreduce(np.random.default_rng().random(state.weights.shape))
        state.step += 1
        state.commit()
        print_event("commit", step=state.step)
        time.sleep(0.02)
    assert state.samples == list(range(state.step * BATCH))
    run_hook("end")
    print_event("end", step=state.step)


def main():
    real_init = _native.init
    _native.init = lambda *arguments: run_hook("init") or real_init(*arguments)
    hvd.init()
    kind = elastic.ObjectState if "plain" in sys.argv else CounterState
    count(kind(step=0, samples=[], weights=np.random.default_rng().random(50_000)))


if __name__ == "__main__":
    main()
