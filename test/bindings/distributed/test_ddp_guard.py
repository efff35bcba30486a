"""The checks for drift and for the source of a NaN, under DDP."""

import contextlib
import re

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import roundel.torch as hvd
from distributed_calls import SIZE
from jobs import guard_warnings, raised


def make_guarded(group=None, make_optimizer=torch.optim.SGD, **options):
    model = DistributedDataParallel(torch.nn.Linear(2, 1), process_group=group)
    optimizer = make_optimizer(model.parameters(), lr=0.01, **options)
    hvd.guard_ddp(model, optimizer)
    return model, optimizer


def backward(model, factor=1.0):
    model(torch.full([2], factor + dist.get_rank())).sum().backward()


def step(model, optimizer, factor=1.0):
    optimizer.zero_grad()
    backward(model, factor)
    optimizer.step()


@pytest.mark.parametrize("members", [[0, 1, 2], [1, 2]])
def test_the_rank_that_makes_a_nan_is_named(ranks, members):
    def check(rank):
        group = dist.new_group(members)
        if rank not in members:
            return None
        model, optimizer = make_guarded(group)
        with guard_warnings() as messages:
            for number in range(1, 7):
                step(model, optimizer, torch.nan if (number, rank) == (4, 2) else 1.0)
        return messages

    for (message,) in filter(None, results := ranks(check)):
        assert re.fullmatch(r'step 4: the gradient of "weight" .* on rank 2 \(\S+\)', message)
    assert [rank for rank in range(SIZE) if results[rank]] == members


@pytest.mark.parametrize("is_synchronized", [False, True])
def test_a_nan_in_an_earlier_pass_of_a_step_is_traced(ranks, is_synchronized):
    def check(rank):
        model, optimizer = make_guarded()
        with contextlib.nullcontext() if is_synchronized else model.no_sync():
            backward(model, torch.inf if rank == 1 else 1.0)
        backward(model)
        with guard_warnings() as messages:
            optimizer.step()
        return [re.search(r"on (.*) \(", each)[1] for each in messages]

    assert ranks(check) == [["rank 1"]] * SIZE


def test_a_skipped_step_gives_no_warning(ranks):
    def check(rank):
        model, optimizer = make_guarded()
        with guard_warnings() as messages:
            backward(model, torch.inf if rank == 1 else 1.0)
            step(model, optimizer)
        return messages

    assert ranks(check) == [[]] * SIZE


@pytest.mark.skipif(torch.__version__ < "2.4", reason="it has no fused Adam for the CPU")
def test_a_step_that_a_scaler_lets_a_fused_optimizer_skip_gives_no_warning(ranks):
    def check(rank):
        model, optimizer = make_guarded(make_optimizer=torch.optim.Adam, fused=True)
        scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
        with guard_warnings() as messages:
            for factor in (1.0, torch.inf if rank == 0 else 1.0, 1.0):
                optimizer.zero_grad()
                scaler.scale(model(torch.full([2], factor)).sum()).backward()
                scaler.step(optimizer)
                scaler.update()
        return messages, scaler.get_scale()

    assert ranks(check) == [([], 4)] * SIZE


def test_a_replica_that_drifts_is_named(ranks):
    def check(rank):
        model, optimizer = make_guarded()
        with guard_warnings() as messages:
            for number in range(75):
                model.module.bias.data += 1e-3 * ((number, rank) == (3, 1))
                step(model, optimizer)
        return messages

    for (message,) in ranks(check):
        assert re.search(r'replicas of "bias" differ: ranks 0, 2 gave .*, rank 1 ', message)


def test_ranks_may_take_different_numbers_of_steps_under_join(ranks):
    def check(rank):
        model, optimizer = make_guarded()
        with model.join():
            for _ in range(1 + rank):
                step(model, optimizer)
        return model.module.weight.tolist()

    assert len({str(each) for each in ranks(check)}) == 1


def test_what_cannot_be_guarded_is_refused(ranks):
    def check(rank):
        plain = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(plain.parameters(), lr=0.01)
        raised(TypeError, hvd.guard_ddp, plain, optimizer, match="not Linear")
        other = DistributedDataParallel(torch.nn.Linear(2, 1))
        raised(ValueError, hvd.guard_ddp, other, optimizer, match="none of this model's")
        raised(ValueError, make_guarded, dist.new_group(backend="gloo"), match="ProcessGroupGloo")

    ranks(check)
