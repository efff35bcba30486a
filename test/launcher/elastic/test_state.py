"""What a state holds after a commit, a restore and a change of ranks."""

import copy
import random
import sys
import time
import warnings

import cloudpickle
import pytest
import torch

import roundel
import roundel.torch as hvd
from elastic_jobs import A, B
from jobs import raised
from roundel.common import elastic
from roundel.torch.elastic import state as handlers

cloudpickle.register_pickle_by_value(sys.modules[__name__])


def test_a_commit_is_a_copy_that_can_be_restored_again_and_again():
    state = elastic.ObjectState(losses=[[1]], step=1)
    state.losses[0].append(2)
    state.commit()
    for _ in range(2):
        state.losses[0].append(3)
        state.step = 9
        state.restore()
        assert (state.losses, state.step) == ([[1, 2]], 1)


def test_values_that_only_pickle_can_be_committed():
    assert elastic.ObjectState(module=random).module is random
    state = elastic.ObjectState(loss=None)
    state.loss = torch.ones((), requires_grad=True) * 2
    state.commit()
    state.loss += 1
    state.restore()
    assert state.loss == 2


def test_misuse_is_refused():
    raised(ValueError, elastic.ObjectState, commit=1, match="cannot be called commit")
    raised(TypeError, elastic.run(print), {"step": 1}, match="must be an elastic State")
    raised(ValueError, next, hvd.elastic.ElasticSampler([1]).batches(0), match="1 sample or more")


def test_models_optimizers_and_schedulers_are_restored_in_place():
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    state = hvd.elastic.TorchState(model, optimizer, scheduler=scheduler)

    def step():
        model(torch.ones(2)).backward()
        optimizer.step()
        scheduler.step()

    def contents():
        moments = optimizer.state_dict()["state"]
        return [model.state_dict(), moments, optimizer.param_groups[0]["lr"], scheduler.last_epoch]

    step()
    state.commit()
    committed = copy.deepcopy(contents())
    for _ in range(2):
        step()
        state.restore()
        torch.testing.assert_close(contents(), committed, rtol=0, atol=0)
        assert model.weight.grad is None
    assert state.scheduler is scheduler


def test_a_custom_handler_restores_a_value_that_was_reassigned():
    class SetHandler(handlers.StateHandler):
        def save(self):
            self.saved = set(self.value)

        def restore(self):
            self.value &= self.saved

    usual = list(handlers.get_handler_registry())
    handlers.set_handler_registry([(set, SetHandler), *usual])
    try:
        state = hvd.elastic.TorchState(seen={1})
    finally:
        handlers.set_handler_registry(usual)
    state.seen = seen = {2}
    seen.add(3)
    state.restore()
    assert state.seen is seen == {2}


def test_the_sampler_shards_the_remaining_samples(shared_job):
    def shard():
        sampler = hvd.elastic.ElasticSampler(range(11), seed=5)
        sampler.set_epoch(2)
        sampler.record_batch(0, 2)
        sampler.reset()
        return len(sampler), list(sampler), list(sampler.batches(3)), sampler.state_dict()

    order = list(range(11))
    random.Random(7).shuffle(order)
    left = order[4:]
    for rank, (length, padded, batches, saved) in enumerate(shared_job(shard)):
        assert (length, padded) == (4, [*left, order[0]][rank::2])
        assert batches == [(left[i : i + 3][rank::2], n) for i, n in ((0, 3), (3, 3), (6, 1))]
        assert saved == {"epoch": 2, "processed_num": 11}


def test_a_second_call_goes_on_with_the_same_samples_on_all_ranks(shared_job):
    def call_twice():
        @hvd.elastic.run
        def take_one(state):
            left = list(state.sampler)
            state.sampler.record_batch(0, 1)
            return left

        state = hvd.elastic.TorchState(sampler=hvd.elastic.ElasticSampler(range(4), shuffle=False))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return take_one(state), take_one(state=state)

    assert shared_job(call_twice) == [([0, 2], [2]), ([1, 3], [3])]


@pytest.mark.long
def test_a_horovod_program_grows_from_one_rank_and_fails_within_backward(tmp_path):
    hosts = tmp_path / "hosts"
    hosts.write_text(A)

    def main():
        import os

        import horovod.torch as hvd
        from horovod.torch.elastic.sampler import ElasticSampler

        hvd.init()
        # Large enough to be sent while backward runs.
        model = torch.nn.Linear(1024, 1024)
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1, 0.9))
        state = hvd.elastic.TorchState(model, optimizer, sampler=ElasticSampler([]), together=0)
        resets = []
        state.register_reset_callbacks([lambda: resets.append(hvd.size())])

        @hvd.elastic.run
        def train(state):
            hosts.write_text(f"{A}\n{B}")
            while state.together < 4:
                if state.together == 2 and os.environ["ROUNDEL_WORKER"] == "1":
                    os._exit(1)
                if state.together == 2 and len(resets) == 1 and hvd.rank() == 0:
                    raised(hvd.PeerError, hvd.barrier)
                # Wait for a new worker, so that it takes part in the first step after the failure.
                while state.together == 2 and hvd.size() == 1:
                    state.check_host_updates()
                    time.sleep(0.01)
                optimizer.zero_grad()
                model(torch.rand(1024)).mean().backward()
                optimizer.step()
                hvd.check_replicas(model)
                state.together += hvd.size() > 1
                state.commit()
            return resets

        return train(state)

    options = {"host_discovery_script": f"cat {hosts}", "cooldown_range": (0.01, 0.01)}
    assert roundel.run(main, **options, timeout=170) == [[2, 1, 2]]


def test_a_scaler_can_step_again_after_a_restore():
    weight = torch.nn.Parameter(torch.ones(1))
    optimizer, scaler = torch.optim.SGD([weight], 1), torch.amp.GradScaler("cpu")
    state = hvd.elastic.TorchState(optimizer=optimizer, scaler=scaler)
    for _ in range(2):
        state.restore()
        scaler.scale(weight.sum()).backward()
        scaler.step(optimizer)
    assert weight.item() == -1
