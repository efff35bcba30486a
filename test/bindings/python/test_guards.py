"""PyTorch's checks for drifting replicas and for the source of a NaN."""

import math
import os

import pytest
import torch

import roundel.torch as hvd
from faults import STEPS_TO_NOTICE, assert_drift, assert_nan_source, with_one_bit_flipped
from jobs import Job, guard_warnings, raised
from training import network


def prepare(model=None, rate=0.0, **options):
    model = model or network(0)
    optimizer = torch.optim.SGD(model.parameters(), rate)
    return model, hvd.DistributedOptimizer(optimizer, model.named_parameters(), **options)


def step(model, optimizer, factor=1.0):
    """`factor` scales the gradient of the last bias."""
    optimizer.zero_grad()
    (model(torch.ones(2, 20)).square().sum() + factor * model[2].bias.sum()).backward()
    optimizer.step()


def on_rank_1(odd, usual=1.0):
    return odd if hvd.rank() == 1 else usual


@pytest.mark.parametrize("op", [hvd.Average, hvd.Adasum])
def test_one_flipped_bit_is_named(shared_job, op):
    def use():
        model, optimizer = prepare(op=op)
        for _ in range(3):
            step(model, optimizer)
        if hvd.rank() == 1:
            weight = model[0].weight.detach()
            weight.copy_(torch.from_numpy(with_one_bit_flipped(weight.numpy())))
        with guard_warnings() as messages:
            for _ in range(STEPS_TO_NOTICE):
                step(model, optimizer)
        return messages

    assert_drift(shared_job(use, size=3), "0.weight" if op == hvd.Average else "parameter.0")


def test_a_learning_rate_that_differs_is_named_at_once(shared_job):
    def use():
        model, optimizer = prepare(rate=0.5)
        step(model, optimizer)
        optimizer.param_groups[0]["lr"] = on_rank_1(0.25, 0.5)
        with guard_warnings() as messages:
            step(model, optimizer)
        return messages

    for (message,) in shared_job(use, size=3):
        assert message.startswith("step 2: the learning rates differ: ranks 0, 2 gave 0.5, rank 1")


def test_parameters_in_other_layouts_or_without_memory_pass(shared_job):
    def use():
        model = network(0)
        if hvd.rank() == 1:
            model[0].weight.data = model[0].weight.data.T.contiguous().T
        model.unused = torch.nn.Parameter(torch.empty(3, device="meta"), requires_grad=False)
        model.empty = torch.nn.Parameter(torch.empty(0))
        model, optimizer = prepare(model)
        with guard_warnings() as messages:
            step(model, optimizer)
        return messages

    assert shared_job(use) == [[], []]


@pytest.mark.parametrize("options", [{}, {"compression": hvd.Compression.bf16}])
def test_the_source_of_a_nan_is_named_once(shared_job, options):
    def use():
        model, optimizer = prepare(rate=0.1, **options)
        with guard_warnings() as messages:
            for factor in (1, 1, on_rank_1(math.nan), 1, 1):
                step(model, optimizer, factor)
        assert model[0].weight.isnan().all(), "the NaN should have spread"
        return messages

    assert_nan_source(shared_job(use, size=3), 3, "2.bias")


def test_a_nan_in_a_sparse_gradient_is_named(shared_job):
    def use():
        table, optimizer = prepare(torch.nn.Embedding(4, 2, sparse=True, _weight=torch.ones(4, 2)))
        with guard_warnings() as messages:
            (table(torch.tensor([hvd.rank()])).sum() * on_rank_1(math.inf)).backward()
            optimizer.step()
        return messages

    assert_nan_source(shared_job(use), 1, "weight")


def test_a_step_that_the_program_skips_is_still_explained(shared_job):
    def use():
        model, optimizer = prepare()
        with guard_warnings() as messages:
            (model[2].bias.sum() * on_rank_1(math.nan)).backward()
            optimizer.zero_grad()
        return messages

    assert_nan_source(shared_job(use), 1, "2.bias")


def test_raise_keeps_the_nan_out_of_the_weights_and_off_is_silent():
    def with_nan():
        model, optimizer = prepare(rate=0.1)
        for _ in range(2):
            error = raised(hvd.NotFiniteError, step, model, optimizer, on_rank_1(math.nan))
            assert (error.name, error.ranks) == ("2.bias", [1])
        step(model, optimizer)
        assert model[2].bias.isfinite().all()
        step(*prepare(network(hvd.rank())))

    def with_drift():
        error = raised(hvd.MismatchError, step, *prepare(network(on_rank_1(1, 0))))
        assert error.name.startswith("0.weight")
        step(*prepare(), on_rank_1(math.nan))

    def restart_with_modes_swapped():
        hvd.shutdown()
        os.environ.update(ROUNDEL_FINITE_CHECK="off", ROUNDEL_REPLICA_CHECK="raise")
        hvd.init()

    with Job(2, ROUNDEL_FINITE_CHECK="raise", ROUNDEL_REPLICA_CHECK="off") as job:
        job.run(with_nan)
        job.run(restart_with_modes_swapped)
        job.run(with_drift)


@pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="it needs PyTorch 2.3")
@pytest.mark.long
def test_a_scalers_skips_are_silent_but_their_source_is_in_the_report():
    def use():
        model, optimizer = prepare()
        scaler = torch.amp.GradScaler("cpu")
        for factor in [1, on_rank_1(math.inf)] * 6:
            optimizer.zero_grad()
            scaler.scale(factor * model[2].bias.sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2.0**10
        return hvd.rank() == 0 and [each["times_not_finite"] for each in hvd.report()["ranks"]]

    with Job(2, ROUNDEL_REPORT=1) as job:
        assert job.run(use)[0] == [0, 6]
        assert job.finish() == 0
        assert "not finite in 6 steps, and in 6 of them only those of rank 1" in job.output


@pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="it needs PyTorch 2.3")
def test_a_scaler_of_the_plain_optimizer_is_silent_until_it_skips_for_too_long(shared_job):
    def use():
        model, scaler = network(0), torch.amp.GradScaler("cpu")
        plain = torch.optim.SGD(model.parameters(), 0.1)
        optimizer = hvd.DistributedOptimizer(plain, model.named_parameters())
        by_step = []
        for _ in range(70):
            with guard_warnings() as messages:
                optimizer.zero_grad()
                scaler.scale(on_rank_1(math.nan) * model[2].bias.sum()).backward()
                scaler.step(plain)
                scaler.update()
            by_step.append(messages)
        return by_step

    for by_step in shared_job(use):
        assert [step for step, messages in enumerate(by_step, 1) if messages] == [64]
        assert "on rank 1 (" in by_step[63][0]
