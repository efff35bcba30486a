"""An elastic program whose state shows whether every sample has been counted exactly once.

A test steers it through files in STEERING_FOLDER. It returns once `finish` exists. If there is a
file PLACE.WORKER when that worker gets to that place, it takes the file away and runs its code.
"""

import hashlib
import json
import os
import time
from pathlib import Path

import numpy as np

import roundel.numpy as hvd
from roundel import _native
from roundel.common import elastic

BATCH = 12


def tell(event, **facts):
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


def is_asked_to(name):
    return Path(os.environ["STEERING_FOLDER"], name).exists()


def pass_trap(place):
    trap = Path(os.environ["STEERING_FOLDER"], f"{place}.{os.environ['ROUNDEL_WORKER']}")
    if trap.exists():
        code = trap.read_text()
        trap.unlink()
        exec(code)


class Ledger(elastic.ObjectState):
    """It is synced in two parts, so that a failure can come between them."""

    def save(self):
        pass_trap("save")
        super().save()

    def sync(self):
        self.step = hvd.broadcast_object(self.step)
        pass_trap("sync")
        super().sync()


@elastic.run
def count(state):
    assert state.samples == list(range(state.step * BATCH))
    tell("start", step=state.step, digest=hashlib.sha1(state.weights).hexdigest())
    while not hvd.allreduce(int(is_asked_to("finish")), op=hvd.Max):
        own = np.arange(BATCH)[hvd.rank() :: hvd.size()] + state.step * BATCH
        state.samples += sorted(hvd.allgather(own).tolist())
        pass_trap("step")
        state.weights += hvd.allreduce(np.random.default_rng().random(state.weights.shape))
        state.step += 1
        state.commit()
        tell("commit", step=state.step)
        time.sleep(0.02)
    assert state.samples == list(range(state.step * BATCH))
    pass_trap("end")
    tell("end", step=state.step)


def main():
    meet = _native.init
    _native.init = lambda *arguments: pass_trap("init") or meet(*arguments)
    hvd.init()
    count(Ledger(step=0, samples=[], weights=np.random.default_rng().random(50_000)))


if __name__ == "__main__":
    main()
