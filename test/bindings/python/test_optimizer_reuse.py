"""Optimizers that are wrapped, copied or bypassed, and gradients that are cleared in other ways."""

import contextlib
import copy
import pickle
import sys
import warnings

import pytest
import torch

import roundel.torch as hvd
import wrappers
from jobs import raised, run
from roundel._compat import zip_strict
from training import (
    assert_like_one_process,
    batches,
    clip,
    is_distributed,
    loss_of,
    network,
    outcome,
    own,
    plain_step,
    sgd,
    train_both_ways,
)

WRAPPERS = ["Sharpness", "Damper", "DampingOptimizer"]
CLEARING = {
    "optimizer": lambda model, optimizer: optimizer.zero_grad(),
    "model": lambda model, optimizer: model.zero_grad(),
    "in place": lambda model, optimizer: model.zero_grad(set_to_none=False),
}


def halve_rate(optimizer):
    optimizer.param_groups[0]["lr"] /= 2


def nested(model, kind, place):
    """Returns the outermost optimizer, and the plain SGD in it."""
    inner, wrap = sgd(model.parameters()), getattr(wrappers, kind)
    if place == "inside":
        return wrap(hvd.DistributedOptimizer(inner)), inner
    return (hvd.DistributedOptimizer(wrap(inner)) if place else wrap(inner)), inner


@pytest.mark.parametrize("place", ["inside", "outside"])
@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_wrapper_keeps_its_schedule_and_momentum_through_every_load(
    shared_job, tmp_path, kind, place
):
    def use():
        alone, model = network(0), network(0)
        (reference, _), (optimizer, inner) = nested(alone, kind, None), nested(model, kind, place)
        state = hvd.elastic.TorchState(model, optimizer)

        def stray():
            """Leaves rank 1 with another rate, and other momentum."""
            if hvd.rank() == 1:
                halve_rate(optimizer)
                inner.state[model[0].bias]["momentum_buffer"] += 1

        def join():
            stray()
            if hvd.rank() == 0:
                hvd.allreduce(torch.ones(1))  # It ends only once rank 1 has joined.
            assert hvd.join(optimizer=optimizer) == 0

        path = tmp_path / "checkpoint"
        loads = [
            lambda: optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict())),
            lambda: (stray(), hvd.broadcast_optimizer_state(optimizer, 0)),
            lambda: (stray(), hvd.broadcast_optimizer_state(inner, 0)),
            lambda: (
                hvd.save_checkpoint(path, o=optimizer),
                hvd.load_checkpoint(path, o=optimizer),
            ),
            lambda: (state.save(), stray(), state.restore()),
            lambda: (stray(), state.sync()),
            join,
            lambda: None,
        ]
        for load, (images, labels) in zip_strict(loads, batches(len(loads))):
            plain_step(alone, reference, images, labels)
            plain_step(model, optimizer, own(images), own(labels))
            load()
            halve_rate(reference)
            halve_rate(optimizer)
            assert inner.param_groups[0]["lr"] == reference.inner.param_groups[0]["lr"]
        return outcome(model, alone)

    assert_like_one_process(shared_job(use))


@pytest.mark.parametrize("way", ["closure", "two calls"])
def test_sharpness_aware_steps_in_a_window_that_ends_early(shared_job, way):
    def step(model, optimizer, images, labels):
        def backward():
            loss_of(model, images, labels).backward()

        optimizer.zero_grad()
        backward()
        if way == "closure":
            return optimizer.step(backward)
        if is_distributed(optimizer):
            optimizer.synchronize()
        optimizer.climb()
        backward()
        return optimizer.descend()

    def use():
        return train_both_ways(
            step, make=lambda p: wrappers.Sharpness(sgd(p)), backward_passes_per_step=2
        )

    assert_like_one_process(shared_job(use))


def test_the_plain_optimizer_and_its_wrapper_are_one(shared_job):
    def train(model, wrap, share):
        plain = wrappers.DampingOptimizer(sgd(model.parameters()))
        before = torch.optim.lr_scheduler.ExponentialLR(plain, 0.9)
        wrapper = wrap(plain)
        after = torch.optim.lr_scheduler.ExponentialLR(wrapper, 0.8)
        takers = [wrapper, plain, wrapper, copy.copy(wrapper).inner, plain, wrapper]
        for taker, (images, labels) in zip_strict(takers, batches(6)):
            plain_step(model, taker, share(images), share(labels))
            before.step()
            after.step()
            state = copy.deepcopy(plain.state_dict())
            state["inner"]["param_groups"][0]["momentum"] /= 2
            plain.load_state_dict(state)
        wrapper.step(factor=0.5)
        assert plain.count == copy.deepcopy(wrapper).count == 6
        return model

    def use():
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            model = train(
                network(0), lambda o: hvd.DistributedOptimizer(o, backward_passes_per_step=2), own
            )
        return outcome(model, train(network(0), lambda o: o, lambda batch: batch))

    assert_like_one_process(shared_job(use))


@pytest.mark.parametrize("way", ["deepcopy", "pickle", "dropped", "Adasum"])
def test_a_step_that_stays_local_warns_once(shared_job, way):
    def use():
        model = network(0)
        plain = sgd(model.parameters())
        wrapper = hvd.DistributedOptimizer(plain, op=hvd.Adasum if way == "Adasum" else hvd.Sum)
        if way == "deepcopy":
            model, plain = copy.deepcopy((model, wrapper))
        elif way == "pickle":
            model, plain = pickle.loads(pickle.dumps((model, wrapper)))
        elif way == "dropped":
            del wrapper
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for batch in batches(2):
                plain_step(model, plain, *batch)
        return ["steps on its own gradients" in str(each.message) for each in caught]

    assert shared_job(use) == [[True]] * 2


def test_a_copy_that_is_wrapped_again_trains_without_a_warning(shared_job):
    def make(parameters):
        parameters = list(parameters)
        first = hvd.DistributedOptimizer(sgd(parameters))
        return copy.deepcopy(first, {id(param): param for param in parameters})

    def use():
        alone, model = network(0), network(0)
        plain, optimizer = sgd(alone.parameters()), make(model.parameters())
        optimizer = hvd.DistributedOptimizer(wrappers.Sharpness(optimizer))
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            for images, labels in batches(3):
                plain_step(alone, plain, images, labels)
                plain_step(model, optimizer, own(images), own(labels))
        return outcome(model, alone)

    assert_like_one_process(shared_job(use))


@pytest.mark.long
def test_a_pickled_optimizer_steps_without_roundel(shared_job):
    def use():
        return pickle.dumps(hvd.DistributedOptimizer(sgd(network(0).parameters())))

    program = (
        f"import pickle, sys; pickle.loads({shared_job(use)[0]!r}).step();"
        "print('roundel' in sys.modules)"
    )
    assert run(sys.executable, "-", input=program).stdout == "False\n"


@pytest.mark.parametrize("way", CLEARING)
def test_a_skip_on_one_rank_is_an_error_however_it_clears(shared_job, way):
    def use():
        model, batch = network(0), next(batches(1))
        optimizer = hvd.DistributedOptimizer(sgd(model.parameters()))
        model[0].bias.register_hook(torch.zeros_like)  # After clipping, it looks cleared.
        loss_of(model, *batch).backward()
        clip(model)
        call = optimizer.step
        if hvd.rank() == 0:
            CLEARING[way](model, optimizer)
            call = loss_of(model, *batch).backward
        return raised(hvd.MismatchError, call, match="different batches").ranks

    assert shared_job(use) == [[0], [0]]


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("first", range(3))
def test_all_ranks_may_skip_in_their_own_way(shared_job, first, passes, op):
    """Only rank 0 has a batch after the skip, which with two passes comes within a window."""

    def step(model, optimizer, images, labels):
        distributed = is_distributed(optimizer)
        clear = list(CLEARING.values())[(first + distributed * hvd.rank()) % 3]
        clear(model, optimizer)
        for _ in range(3):
            loss_of(model, images, labels).backward()
        clear(model, optimizer)
        if not distributed or hvd.rank() == 0:
            factor = hvd.size() if distributed and op == hvd.Average else 1
            for _ in range(passes):
                (factor * loss_of(model, *next(batches(1)))).backward()
            clip(model)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            optimizer.step()

    def use():
        return train_both_ways(step, backward_passes_per_step=passes, op=op)

    assert_like_one_process(shared_job(use, size=3))


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
@pytest.mark.parametrize("way", ["one pass", "two passes", "no_sync", "short window", "uneven"])
def test_an_optimizer_gets_the_hessian_of_the_global_batch(shared_job, way, op):
    def step(model, optimizer, images, labels):
        distributed = is_distributed(optimizer)
        share = hvd.size() if distributed and op == hvd.Sum else 1
        optimizer.zero_grad()
        pauses = distributed and way == "no_sync"
        with optimizer.no_sync() if pauses else contextlib.nullcontext():
            (loss_of(model, images, labels) / share).backward(create_graph=True)
        if way in ("two passes", "no_sync"):
            (loss_of(model, -images, labels) / share).backward(create_graph=True)
        if way == "uneven" and (not distributed or hvd.rank() == 0):
            factor = hvd.size() / share if distributed else 1
            (factor * model[2].bias.exp().sum()).backward(create_graph=True)
        optimizer.step()

    def use():
        return train_both_ways(
            step,
            make=lambda parameters: wrappers.Newton(parameters, lr=0.3),
            steps=3,
            op=op,
            backward_passes_per_step=1 + (way == "short window"),
        )

    assert_like_one_process(shared_job(use, size=3), 1e-5)


def test_reduced_gradients_have_further_derivatives(shared_job):
    def derivatives(model, images, labels, share):
        images = images.clone().requires_grad_()
        loss_of(model, share(images), share(labels)).backward(create_graph=True)
        params = list(model.parameters())
        penalty = sum(param.grad.square().sum() for param in params)
        (by_image,) = torch.autograd.grad(penalty, images, retain_graph=True)
        second = torch.autograd.grad(penalty, params, create_graph=True)
        third = torch.autograd.grad(sum(each.sin().sum() for each in second), params, None, True)
        model.zero_grad()
        penalty.backward()
        return share(by_image), second, third, [param.grad for param in params]

    def use():
        model, batch = network(0), next(batches(1))
        _optimizer = hvd.DistributedOptimizer(sgd(model.parameters()))
        by_image, *got = derivatives(model, *batch, own)
        all_images, *expected = derivatives(network(0), *batch, lambda batch: batch)
        torch.testing.assert_close(got, expected)
        torch.testing.assert_close(by_image / hvd.size(), own(all_images))

        _optimizer = hvd.DistributedOptimizer(sgd(model.parameters()), op=hvd.Max)
        model.zero_grad()
        with pytest.warns(RuntimeWarning, match="have no graph"):
            loss_of(model, *batch).backward(create_graph=True)
        assert not model[0].bias.grad.requires_grad

    shared_job(use)


@pytest.mark.parametrize("kind", ["SparseAdam", "wrapped SparseAdam", "Adam"])
@pytest.mark.parametrize("transport", ["shm", pytest.param("mpi", marks=pytest.mark.long)])
def test_sparse_as_dense_gives_each_optimizer_the_layout_that_it_needs(shared_job, kind, transport):
    # By step and rank, (row, gradient) pairs. Row 0 comes to have a gradient of zero, twice.
    steps = [
        [[(0, 1.0), (1, 2.0)], [(1, 3.0)]],
        [[], [(0, -0.0), (2, -1.0)]],
        [[(0, 1.0)], [(0, -1.0), (3, 1.0)]],
    ]

    def train(ranks, wrap, is_sparse):
        table = torch.nn.Embedding.from_pretrained(torch.zeros(5, 2), False, sparse=is_sparse)
        optimizer = getattr(torch.optim, kind.split()[-1])(table.parameters(), lr=0.1)
        optimizer = wrap(wrappers.Damper(optimizer) if "wrapped" in kind else optimizer)
        for pairs in steps:
            optimizer.zero_grad()
            for row, gradient in (pair for rank in ranks for pair in pairs[rank]):
                (table(torch.tensor(row)).sum() * gradient).backward()
            optimizer.step()
        return table

    def use():
        def wrap(optimizer):
            return hvd.DistributedOptimizer(optimizer, op=hvd.Sum, sparse_as_dense=True)

        alone = train(range(2), lambda optimizer: optimizer, kind != "Adam")
        return outcome(train([hvd.rank()], wrap, True), alone)

    assert_like_one_process(shared_job(use, transport=transport))
