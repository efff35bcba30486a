"""Runs the elastic example unchanged, with checks of its replicas and samples.

It prints the same events as `elastic_counter.py`. After each change of ranks it runs a few steps
and then slows down, so that a test has time to make the next change.
"""

import hashlib
import pickle
import runpy
import sys
import time

import torch

import roundel.torch as hvd
from elastic_counter import flag_is_set, print_event, run_hook
from jobs import ROOT

STEPS_AT_FULL_SPEED = 50


class AuditedSampler(hvd.elastic.ElasticSampler):
    """Counts, as a part of its state, how often all ranks together have been given each sample."""

    def __init__(self, dataset, **options):
        super().__init__(dataset, **options)
        self.uses = torch.zeros(len(dataset), dtype=torch.uint8)

    def batches(self, total):
        for indices, size in super().batches(total):
            given = hvd.allgather(torch.tensor(indices, dtype=torch.long))
            self.uses.index_add_(0, given, torch.ones_like(given, dtype=torch.uint8))
            yield indices, size
        assert (self.uses == self.epoch + 1).all()
        print_event("audit", uses=self.uses.unique().tolist())

    def state_dict(self):
        return super().state_dict() | {"uses": self.uses}

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.uses = state_dict.get("uses", self.uses)


class AuditedState(hvd.elastic.TorchState):
    def digest(self):
        moments = self.optimizer.state_dict()["state"].values()
        tensors = [*self.model.parameters(), *(each["exp_avg"] for each in moments)]
        parts = [self.sampler.processed_num, *(each.detach().numpy().tobytes() for each in tensors)]
        return hashlib.sha1(pickle.dumps(parts)).hexdigest()

    def sync(self):
        run_hook("sync")
        super().sync()
        self.first_step = self.step
        print_event("start", step=self.step, digest=self.digest())

    def commit(self):
        hvd.check_replicas(self.model)
        super().commit()
        print_event("commit", step=self.step)
        if self.step - self.first_step > STEPS_AT_FULL_SPEED and not flag_is_set("finish"):
            time.sleep(1)


if __name__ == "__main__":
    hvd.elastic.ElasticSampler, hvd.elastic.TorchState = AuditedSampler, AuditedState
    sys.path.insert(0, str(ROOT / "examples"))
    runpy.run_path(str(ROOT / "examples/elastic_fashion_mnist.py"), run_name="__main__")
    print_event("end")
