"""The optimizer's options, state and errors, and broadcasting its state."""

import copy
import gc
import pickle
import warnings
from unittest import mock

import pytest
import torch

import roundel.torch as hvd
from jobs import raised
from roundel._compat import zip_strict
from training import (
    assert_like_one_process,
    batches,
    count_storages,
    is_distributed,
    loss_of,
    network,
    own,
    plain_step,
    sgd,
    train_both_ways,
    weights,
)


@pytest.mark.parametrize(("size", "transport"), [(2, "shm"), (3, "shm"), (3, "mpi")])
@pytest.mark.long_except("shm")
def test_fifty_sgd_steps_equal_one_process(shared_job, size, transport):
    def use():
        return train_both_ways(make=lambda p: torch.optim.SGD(p, lr=0.1), steps=50)

    results = shared_job(use, size=size, transport=transport)
    print(f"{size} ranks are within {results[0][1]:.1e} of one process")
    assert_like_one_process(results)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"groups": 3}, 1e-6),
        ({"num_groups": 9}, 1e-6),
        ({"gradient_predivide_factor": 4.0}, 1e-6),
        ({"compression": hvd.Compression.fp16}, 1e-3),
        ({"compression": hvd.Compression.bf16}, 5e-3),
    ],
)
def test_options_do_not_change_the_result(shared_job, options, tolerance):
    assert_like_one_process(shared_job(lambda: train_both_ways(**options)), tolerance)


def test_clipping_after_synchronize_equals_one_process(shared_job):
    def step(model, optimizer, images, labels):
        optimizer.zero_grad()
        loss_of(model, images, labels).backward()
        if hasattr(optimizer, "synchronize"):
            optimizer.synchronize()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()

    assert_like_one_process(shared_job(lambda: train_both_ways(step)))


def test_a_closure_is_reduced_each_time_that_it_runs(shared_job):
    def step(model, optimizer, images, labels):
        def closure():
            optimizer.zero_grad()
            loss = loss_of(model, images, labels)
            loss.backward()
            return loss

        optimizer.step(closure)

    def make(parameters):
        return torch.optim.LBFGS(parameters, max_iter=3, line_search_fn="strong_wolfe")

    assert_like_one_process(shared_job(lambda: train_both_ways(step, make=make, steps=1)), 1e-4)


@pytest.mark.parametrize("case", ["kept", "set to None", "assigned"])
def test_only_new_gradients_become_views_of_their_bucket(shared_job, case):
    def use():
        storages = []

        def step(model, optimizer, images, labels):
            optimizer.zero_grad(set_to_none=case == "set to None")
            for param in model.parameters() if case == "assigned" else ():
                param.grad = torch.zeros_like(param)
            loss_of(model, images, labels).backward()
            optimizer.step()
            if is_distributed(optimizer):
                storages.append(count_storages(model))

        with mock.patch("roundel.torch._views.DEVICE", "cpu"):
            return train_both_ways(step, steps=3), storages

    outcomes, storages = zip_strict(*shared_job(use))
    assert_like_one_process(outcomes)
    expected = {"kept": [1, 1, 1], "set to None": [1, 4, 4], "assigned": [4, 4, 4]}[case]
    assert storages == (expected, expected)


def test_each_optimizers_gradients_become_views_in_its_own_first_round(shared_job):
    def use():
        models = [network(0), network(0)]
        optimizers = [hvd.DistributedOptimizer(sgd(each.parameters())) for each in models]
        with mock.patch("roundel.torch._views.DEVICE", "cpu"):
            for model, optimizer in zip_strict(models, optimizers):
                model(torch.ones(20)).sum().backward()
                optimizer.step()
        return [count_storages(model) for model in models]

    assert shared_job(use) == [[1, 1]] * 2


def test_gradients_are_reduced_while_backward_runs(shared_job):
    def use():
        model = network(0)
        model[2] = torch.nn.Linear(32, 20_000)
        optimizer = hvd.DistributedOptimizer(
            sgd(model.parameters()), model.named_parameters(), op=hvd.Sum
        )
        hidden = model[:2](torch.ones(1, 20))
        seen = []

        def midway(_):
            # Batches run in order, so the last layer's are done once the barrier is.
            hvd.barrier()
            seen.extend(model[2].bias.grad[:10].tolist())

        hidden.register_hook(midway)
        model[2](hidden).sum().backward()
        optimizer.synchronize()
        optimizer.step()
        return seen, model[2].bias.grad[:10].tolist()

    assert shared_job(use) == [([2] * 10, [2] * 10)] * 2


@pytest.mark.parametrize("when", ["before zero_grad", "after zero_grad"])
def test_the_programs_own_hook_runs_beside_the_optimizers(shared_job, when):
    def use():
        weight = torch.nn.Parameter(torch.ones(1))
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=0), op=hvd.Sum)
        seen = []
        for factor in (10, 1, 100):
            if when == "after zero_grad":
                optimizer.zero_grad()
            hook = weight.register_hook(lambda grad, by=factor: grad * by) if factor > 1 else None
            if when == "before zero_grad":
                optimizer.zero_grad()
            for _ in range(2):  # The second pass must not sum the result of the first again.
                weight.sum().backward()
            optimizer.step()
            seen.append(weight.grad.item())
            if hook:
                hook.remove()
        return seen

    assert shared_job(use) == [[40, 4, 400]] * 2


def test_missing_gradients_count_as_zero_unless_all_ranks_lack_them(shared_job):
    def use():
        some, none, late = (torch.nn.Parameter(torch.ones(1)) for _ in range(3))
        late.requires_grad = False
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([some, none, late], lr=1))
        late.requires_grad = True
        if hvd.rank() == 0:
            (some + 3 * late).backward()
        optimizer.step()
        return some.item(), none.grad, late.item()

    assert shared_job(use) == [(0.5, None, -0.5)] * 2


def test_two_optimizers_may_share_names_and_a_backward_pass(shared_job):
    def use():
        models = [network(0), network(1)]
        stepping, idle = (
            hvd.DistributedOptimizer(sgd(m.parameters()), m.named_parameters()) for m in models
        )
        for images, labels in batches(2):
            sum(loss_of(model, own(images), own(labels)) for model in models).backward()
            stepping.step()
            stepping.zero_grad()
            idle.zero_grad()
        assert torch.equal(weights(models[1]), weights(network(1)))
        return weights(models[0]).tolist()

    first, second = shared_job(use)
    assert first == second != weights(network(0)).tolist()


def test_misuse_is_an_error_and_not_a_silent_drift(shared_job):
    def use():
        model = network(0)
        batch = next(batches(1))
        named = list(model.named_parameters())
        for options, words in [
            ({"named_parameters": named[1:]}, r"lacks .* shapes \[\[32, 20\]\]"),
            ({"named_parameters": named + named[:1]}, "repeats these names"),
            ({"named_parameters": model.parameters()}, "pairs"),
            ({"backward_passes_per_step": 0}, "backward_passes_per_step"),
            ({"op": hvd.Sum, "gradient_predivide_factor": 2}, "needs op=Average"),
            ({"groups": 0}, "groups must be"),
            ({"groups": [[named[0][1]], [named[0][1]]]}, "more than once"),
        ]:
            with pytest.raises(ValueError, match=words):
                hvd.DistributedOptimizer(sgd(model.parameters()), **options)

        optimizer = hvd.DistributedOptimizer(sgd(model.parameters()), named)
        other = hvd.DistributedOptimizer(sgd(network(0).parameters()))
        raised(hvd.MismatchError, [optimizer, other][hvd.rank()].step, match="optimizers differ")

        big = torch.nn.Parameter(torch.ones(10**6))
        other.add_param_group({"params": [big]})

        def halve(param):
            param.grad /= 2

        big.register_post_accumulate_grad_hook(halve)
        raised(RuntimeError, big.sum().backward, match="changed while it was being reduced")

        uneven = torch.nn.Parameter(torch.ones(1 + hvd.rank()))
        other.add_param_group({"params": [uneven]})
        raised(hvd.MismatchError, uneven.sum().backward, match="parameter.5 .* shapes differ")
        del other

        # One rank skips a step after backward, and the other takes it.
        loss_of(model, *batch).backward()
        if hvd.rank() == 0:
            optimizer.zero_grad()
        call = loss_of(model, *batch).backward if hvd.rank() == 0 else optimizer.step
        raised(hvd.MismatchError, call, match="different batches")
        plain_step(model, optimizer, *batch)

    shared_job(use)


def test_the_wrapper_keeps_class_state_hooks_and_scheduler(shared_job):
    def use():
        model = network(0)
        batch = next(batches(1))
        plain = torch.optim.Adam(model.parameters(), lr=1.0)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(plain, 0.5)
        plain_step(model, plain, *batch)
        steps = []
        plain.register_step_post_hook(lambda *_: steps.append(1))

        # The hooks of a wrapper that was thrown away must go with it.
        hvd.DistributedOptimizer(plain)
        gc.collect()
        optimizer = hvd.DistributedOptimizer(plain)
        optimizer.load_state_dict(optimizer.state_dict())
        for _ in range(2):
            plain_step(model, optimizer, *batch)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            scheduler.step()
            assert type(copy.deepcopy(optimizer)) is torch.optim.Adam
            assert b"roundel" not in pickle.dumps((model, optimizer))
        assert isinstance(optimizer, torch.optim.Adam)
        return (
            type(optimizer).__name__,
            optimizer.state[model[0].bias]["step"].item(),
            len(steps),
            optimizer.param_groups[0]["lr"],
        )

    assert shared_job(use) == [("Adam", 3, 2, 0.5)] * 2


def test_an_optimizer_reduces_within_its_process_set(shared_job):
    def use():
        pair = hvd.add_process_set([0, 2])
        weight = torch.nn.Parameter(torch.zeros(1))
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1), process_set=pair)
        (weight * 10 ** hvd.rank()).backward()
        optimizer.step()
        hvd.remove_process_set(pair)
        return weight.item()

    assert shared_job(use, size=3) == [-50.5, -10, -50.5]


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam, torch.optim.LBFGS])
def test_optimizer_state_arrives_whole(shared_job, kind):
    def use():
        model = network(0)
        model[0].weight.requires_grad = False
        optimizer = kind(model.parameters(), lr=0.5)
        batch = next(batches(1))

        def closure():
            optimizer.zero_grad()
            loss = loss_of(model, *batch)
            loss.backward()
            return loss

        if hvd.rank() == 1:
            optimizer.step(closure)
            optimizer.param_groups[0]["lr"] = 0.01
        before = weights(model)
        expected = hvd.broadcast_object(copy.deepcopy(optimizer.state_dict()), root_rank=1)
        hvd.broadcast_optimizer_state(optimizer, root_rank=1)
        assert torch.equal(weights(model), before)
        assert optimizer.state_dict()["param_groups"] == expected["param_groups"]
        torch.testing.assert_close(
            optimizer.state_dict()["state"], expected["state"], rtol=0, atol=0
        )
        # PyTorch 2.1 gives plain SGD a state that holds only None.
        filled = [s for s in optimizer.state.values() if any(v is not None for v in s.values())]
        return optimizer.param_groups[0]["lr"], len(filled)

    states = {torch.optim.SGD: 0, torch.optim.Adam: 3, torch.optim.LBFGS: 1}[kind]
    assert shared_job(use) == [(0.01, states)] * 2


def test_training_goes_on_after_an_abort_in_the_middle_of_a_step(shared_job):
    def interrupted_step(model, optimizer, images, labels):
        optimizer.zero_grad()
        if hvd.rank() == 0:
            raised(hvd.AbortedError, loss_of(model, images, labels).backward)
        else:
            hvd.abort("a drill")
        hvd.reset()
        plain_step(model, optimizer, images, labels)
        hvd.reset()  # The next abort would fail a rank that is still in this step.

    assert_like_one_process(shared_job(lambda: train_both_ways(interrupted_step, plain_step)))


def test_skip_synchronize_never_steps_on_gradients_in_flight(shared_job):
    def step(model, optimizer, images, labels):
        optimizer.zero_grad()
        loss_of(model, images, labels).backward()
        with optimizer.skip_synchronize():
            optimizer.step()

    assert_like_one_process(shared_job(lambda: train_both_ways(step, plain_step)))


def test_optimizer_state_is_checked_and_reaches_the_wrapper(shared_job):
    def use():
        different = sgd([torch.nn.Parameter(torch.ones(hvd.rank() + 1))])
        raised(hvd.MismatchError, hvd.broadcast_optimizer_state, different, 0, match="shapes")
        inner = sgd(network(0).parameters())
        wrapper = hvd.DistributedOptimizer(inner)
        hvd.broadcast_optimizer_state(inner, root_rank=0)
        return wrapper.param_groups is inner.param_groups and wrapper.state is inner.state

    assert shared_job(use) == [True, True]
