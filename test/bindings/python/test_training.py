"""PyTorch's usual loops, unchanged, against one process."""

import contextlib
import functools
import gc
import random
import tempfile
import warnings
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import roundel.torch as hvd
from jobs import Job, raised
from roundel._compat import zip_strict
from training import (
    assert_like_one_process,
    batches,
    clip,
    clipped_step,
    is_distributed,
    loss_of,
    network,
    outcome,
    own,
    sgd,
    train_both_ways,
    weights,
)


@pytest.fixture
def like_one_process(shared_job):
    def check(*arguments, size=2, **options):
        assert_like_one_process(
            shared_job(lambda: train_both_ways(*arguments, **options), size=size)
        )

    return check


def test_backward_clip_step(like_one_process):
    like_one_process(clipped_step)


@pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="it needs CUDA before 2.3")
@pytest.mark.parametrize("zeroed", ["optimizer", "model"])
def test_all_skip_the_step_in_which_one_rank_overflows(shared_job, zeroed):
    def use():
        scalers = [torch.amp.GradScaler("cpu", init_scale=4.0) for _ in range(2)]
        counts = [0, 0]

        def step(model, optimizer, images, labels):
            which = is_distributed(optimizer)
            counts[which] += 1
            overflows = counts[which] == 2 and (not which or hvd.rank() == 1)
            (optimizer if zeroed == "optimizer" else model).zero_grad()
            loss = loss_of(model, images, labels) * (float("inf") if overflows else 1)
            scalers[which].scale(loss).backward()
            scalers[which].unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scalers[which].step(optimizer)
            scalers[which].update()

        result = train_both_ways(step)
        assert [scaler.get_scale() for scaler in scalers] == [2, 2]
        return result

    assert_like_one_process(shared_job(use))


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
@pytest.mark.parametrize("way", ["window", "no_sync", "every pass", "short window"])
def test_accumulation(like_one_process, way, op):
    def step(model, optimizer, images, labels):
        distributed = is_distributed(optimizer)
        optimizer.zero_grad()
        for index, part in enumerate(zip_strict(images.chunk(3), labels.chunk(3))):
            pauses = distributed and way == "no_sync" and index < 2
            with optimizer.no_sync() if pauses else contextlib.nullcontext():
                share = hvd.size() if distributed and op == hvd.Sum else 1
                (loss_of(model, *part) / share).backward()
        if way != "short window":
            clip(model)
        optimizer.step()

    passes = {"window": 3, "short window": 4}.get(way, 1)
    like_one_process(step, backward_passes_per_step=passes, op=op)


@pytest.mark.parametrize("compression", [hvd.Compression.none, hvd.Compression.bf16])
@pytest.mark.long_except("None")
def test_steps_may_use_other_parameters_once_buckets_exist(shared_job, compression):
    """The large parameters fill buckets during backward, on some ranks or on all."""

    def use():
        sizes = [3, 1_200_000, 5, 700_000, 700_000, 2]
        params = [torch.nn.Parameter(torch.zeros(size)) for size in sizes]
        optimizer = hvd.DistributedOptimizer(sgd(params), op=hvd.Sum, compression=compression)
        choices = random.Random(0)
        for step in range(24):
            used = [
                choices.sample(range(6), choices.randint(0, 6)) if step % 4 == 3 else range(6)
                for _ in range(hvd.size())
            ]
            optimizer.zero_grad()
            if own_used := used[hvd.rank()]:
                sum(params[index].sum() * (hvd.rank() + 1) for index in own_used).backward()
            optimizer.step()
            for index, param in enumerate(params):
                expected = sum(rank + 1 for rank, theirs in enumerate(used) if index in theirs)
                got = [0] if param.grad is None else param.grad.unique().tolist()
                assert (got, param.grad is None) == ([expected], expected == 0)

    shared_job(use, size=3)


def test_a_steady_step_is_one_operation_for_each_bucket_and_gathers_nothing():
    def use():
        model = network(0)
        optimizer = hvd.DistributedOptimizer(sgd(model.parameters()), model.named_parameters())
        clipped_step(model, optimizer, *next(batches(1)))
        with tempfile.TemporaryDirectory() as folder:
            hvd.start_timeline(f"{folder}/timeline.json")
            clipped_step(model, optimizer, *next(batches(1)))
            hvd.stop_timeline()
            return Path(folder, "timeline.json").read_text() if hvd.rank() == 0 else None

    with Job(2) as job:
        timeline = job.run(use)[0]
    assert "2.bias and 3 more" in timeline
    assert "0.weight" not in timeline
    assert "allgather" not in timeline.lower()


def test_nothing_is_sent_before_the_last_pass_of_a_window(shared_job):
    def use():
        weight = torch.nn.Parameter(torch.zeros(1))
        optimizer = hvd.DistributedOptimizer(sgd([weight]), backward_passes_per_step=2)
        seen = []
        for pauses in (False, False, False, True, False):
            with optimizer.no_sync() if pauses else contextlib.nullcontext():
                (weight * 2 * hvd.rank()).backward()
            seen.append(weight.grad.item())
        (weight * 1).backward()
        weight.grad.mul_(2)
        with pytest.warns(UserWarning, match="window was cut short"):
            optimizer.step()
        return seen

    assert shared_job(use) == [[0, 2, 2, 2, 5], [2, 2, 4, 6, 5]]


class Tied(torch.nn.Module):
    """Large enough for its one weight to be sent before backward is through with it."""

    def __init__(self, seed, reentrant):
        super().__init__()
        torch.manual_seed(seed)
        self.first = torch.nn.Linear(20, 800)
        self.tied = torch.nn.Linear(800, 800)
        self.reentrant = reentrant

    def forward(self, images):
        hidden = self.first(images)
        for _ in range(2):
            hidden = checkpoint(self.tied, hidden.tanh(), use_reentrant=self.reentrant)
        return self.tied(hidden)[:, :10]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("passes", "op"), [(1, hvd.Average), (2, hvd.Sum)])
def test_tied_weights_under_activation_checkpointing(like_one_process, reentrant, passes, op):
    def step(model, optimizer, images, labels):
        optimizer.zero_grad()
        share = hvd.size() if is_distributed(optimizer) and op == hvd.Sum else 1
        for _ in range(passes):
            (loss_of(model, images, labels) / share).backward()
        clip(model)
        optimizer.step()

    build = functools.partial(Tied, reentrant=reentrant)
    like_one_process(step, build=build, backward_passes_per_step=passes, op=op)


def test_a_compiled_step(like_one_process):
    def step(model, optimizer, images, labels):
        compiled = torch.compile(clipped_step, backend="aot_eager")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            (compiled if is_distributed(optimizer) else clipped_step)(
                model, optimizer, images, labels
            )

    # PyTorch 2.1 cannot compile SGD with momentum.
    like_one_process(step, make=lambda parameters: torch.optim.SGD(parameters, lr=0.5))


@pytest.mark.parametrize("how", ["unfrozen", "added", "added to the wrapped one"])
def test_a_layer_that_comes_later_is_reduced_in_time_to_be_clipped(shared_job, how):
    def use():
        models = alone, model = network(0), network(0)
        for each in models:
            each[0].requires_grad_(False)
        inner = [sgd((each if how == "unfrozen" else each[2]).parameters()) for each in models]
        optimizers = inner[0], hvd.DistributedOptimizer(inner[1])
        for step, (images, labels) in enumerate(batches(4)):
            for each, optimizer, wrapped in zip_strict(models, optimizers, inner):
                if step == 1:
                    each[0].requires_grad_(True)
                if step == 1 and how != "unfrozen":
                    target = optimizer if how == "added" else wrapped
                    target.add_param_group({"params": each[0].parameters()})
            clipped_step(alone, optimizers[0], images, labels)
            clipped_step(model, optimizers[1], own(images), own(labels))
        assert not torch.equal(model[0].weight, network(0)[0].weight)
        return outcome(model, alone)

    assert_like_one_process(shared_job(use))


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
def test_ranks_may_run_any_number_of_backward_passes_for_several_optimizers(shared_job, op):
    """Rank r runs r of them, over different heads, so rank 0 has nothing to clip."""

    def train(ranks, wrap, divisor):
        heads = torch.nn.ModuleList(network(seed) for seed in range(3))
        optimizers = [wrap(sgd(part.parameters())) for part in (heads[:1], heads[1:])]
        for images, labels in batches(3):
            heads.zero_grad()
            for rank in ranks:
                for head in heads[:rank]:
                    (loss_of(head, images[rank::3], labels[rank::3]) / divisor).backward()
            torch.nn.utils.clip_grad_norm_(heads.parameters(), 0.1)
            for optimizer in optimizers:
                optimizer.step()
            assert heads[2][0].weight.grad is None
        return heads

    def use():
        wrap = functools.partial(hvd.DistributedOptimizer, op=op)
        alone = train(range(3), lambda optimizer: optimizer, 1 if op == hvd.Sum else 3)
        return outcome(train([hvd.rank()], wrap, 1), alone)

    assert_like_one_process(shared_job(use, size=3))


def test_optimizers_that_share_a_parameter_reduce_it_once(shared_job):
    def use():
        weight = torch.nn.Parameter(torch.zeros(1))
        both = [hvd.DistributedOptimizer(torch.optim.SGD([weight], 1), op=hvd.Sum) for _ in "ab"]
        (weight * (hvd.rank() + 1)).backward()
        for optimizer in both:
            optimizer.step()
            weight.grad.clamp_(max=9)
        # A gradient that is set by hand has not been reduced.
        weight.grad = torch.ones(1)
        both[0].step()
        return weight.item()

    assert shared_job(use) == [-8, -8]


def scalar(**options):
    weight = torch.nn.Parameter(torch.zeros(1))
    return weight, hvd.DistributedOptimizer(torch.optim.SGD([weight], 1), **options)


def test_gradients_that_are_set_by_hand_are_reduced(shared_job):
    def use():
        weight, optimizer = scalar()
        own = torch.tensor([1.0 + 2 * hvd.rank()])
        weight.backward(own * 100)
        weight.grad = own.clone()
        optimizer.step()
        weight.grad.data.copy_(own)
        optimizer.step()
        return weight.item()

    assert shared_job(use) == [-4, -4]


@pytest.mark.parametrize(("op", "divisor"), [(hvd.Average, 3), (hvd.Sum, 1)])
def test_a_further_pass_adds_its_own_share_whatever_the_other_ranks_do(shared_job, op, divisor):
    """Rank 0 has joined, and rank 1 has changed its gradient before rank 2's second pass."""

    def use():
        weight, optimizer = scalar(op=op)
        if hvd.rank() > 0:
            for _ in range(hvd.rank()):
                (3 * weight).backward()
                torch.autograd.grad(weight * 1, weight)
            weight.grad *= 2
            optimizer.step()
        hvd.join()
        return weight.item() * divisor

    assert shared_job(use, size=3) == [0, -18, -18]


@pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="it needs CUDA before 2.3")
def test_an_overflow_in_a_short_window_is_seen_by_all(shared_job):
    def use():
        weight, optimizer = scalar(backward_passes_per_step=2)
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
        for factor in ([1, float("inf")], [1, 3]):
            optimizer.zero_grad()
            scaler.scale(weight * factor[hvd.rank()]).backward()
            scaler.step(optimizer)
            scaler.update()
        return weight.item(), scaler.get_scale()

    assert shared_job(use) == [(-2, 2)] * 2


def test_parameters_may_be_replaced_and_backward_may_fail(shared_job):
    def use():
        old, optimizer = scalar()
        weight = torch.nn.Parameter(torch.zeros(1))
        optimizer.param_groups = [optimizer.param_groups[0] | {"params": [weight]}]
        optimizer.zero_grad()
        failing_backward(weight)
        optimizer.zero_grad()
        ((weight + old) * hvd.rank()).backward()
        return weight.grad.item(), old.grad.item()

    assert shared_job(use) == [(0.5, 0), (0.5, 1)]


def failing_backward(weight):
    failing = torch.ones(1, requires_grad=True) * 1
    failing.register_hook(lambda _: 1 / 0)
    raised(ZeroDivisionError, (weight * 1 + failing).backward)


def test_a_failed_backward_leaves_no_trace_in_a_new_optimizer_or_after_no_sync(shared_job):
    def use():
        weight, optimizer = scalar()
        failing_backward(weight)
        weight, optimizer = scalar()
        gc.collect()
        optimizer.zero_grad()
        if hvd.rank() == 1:
            with optimizer.no_sync():
                failing_backward(weight)
            optimizer.zero_grad()
        (weight * 4 * hvd.rank()).backward()
        optimizer.step()
        return weight.item()

    assert shared_job(use) == [-2, -2]


def test_a_sparse_parameter_is_trained(shared_job):
    def use():
        weight = torch.nn.Parameter(torch.eye(2).to_sparse())
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1))
        (torch.sparse.sum(weight) * 4 * hvd.rank()).backward()
        optimizer.step()
        return weight.to_dense().tolist()

    assert shared_job(use) == [[[-1, 0], [0, -1]]] * 2


def test_gradients_that_are_zeroed_in_place_are_still_reduced_during_backward(shared_job):
    def use():
        layers = torch.nn.Sequential(*(torch.nn.Linear(400, 400) for _ in range(12)))
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(layers.parameters(), 0))
        seen = []

        def look(_):
            hvd.barrier()
            seen.append(layers[-1].bias.grad[0].item())

        for _ in range(3):
            layers.zero_grad(set_to_none=False)
            inputs = torch.ones(400, requires_grad=True) * 1
            inputs.register_hook(look)
            (layers(inputs).sum() * 4 * hvd.rank()).backward()
            optimizer.step()
        return seen

    assert shared_job(use) == [[2, 2, 2]] * 2


def test_uneven_batches_then_join(shared_job):
    counts = [7, 10]

    def make(model, wrap):
        optimizer = wrap(torch.optim.Adam(model.parameters(), lr=0.01))
        return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    def use():
        alone, model = network(0), network(0)
        plain, plain_scheduler = make(alone, lambda optimizer: optimizer)
        optimizer, scheduler = make(model, hvd.DistributedOptimizer)
        for _ in range(2):
            for step, (images, labels) in enumerate(batches(10)):
                plain.zero_grad()
                for rank in (rank for rank in (0, 1) if step < counts[rank]):
                    (loss_of(alone, images[rank::2], labels[rank::2]) / 2).backward()
                clip(alone)
                plain.step()
                plain_scheduler.step()
                if step < counts[hvd.rank()]:
                    clipped_step(model, optimizer, own(images), own(labels))
                    scheduler.step()
            assert hvd.join(model=model, optimizer=optimizer, scheduler=scheduler) == 1
            assert hvd.allreduce(torch.ones(1), op=hvd.Sum).item() == 2
        return outcome(model, alone)

    assert_like_one_process(shared_job(use), 1e-5)


def test_accuracy_is_exact_over_uneven_shards(shared_job):
    def use():
        right = (torch.arange(10_000) % 7 < 3).double()
        shard = [right[:7001], right[7001:], right[:0]][hvd.rank()]
        assert hvd.weighted_mean(shard.mean(), len(shard)) == pytest.approx(
            right.mean().item(), abs=1e-15
        )
        assert hvd.weighted_mean([1, hvd.rank()], hvd.rank()) == [1, 5 / 3]
        raised(ValueError, hvd.weighted_mean, 1, -1, match="weight must be")

        sampler = hvd.ShardSampler(right, seed=3)
        orders = []
        for epoch, skip in ((0, 0), (1, 0), (1, 9000)):
            sampler.set_epoch(epoch, skip)
            assert len(sampler) == len(list(sampler))
            orders.append(list(sampler))
        assert orders[0] != orders[1]
        assert orders[2] == orders[1][3000:]
        return orders[0]

    shards = shared_job(use, size=3)
    assert [len(shard) for shard in shards] == [3334, 3333, 3333]
    assert sorted(index for shard in shards for index in shard) == list(range(10_000))


@pytest.mark.parametrize("sparse_as_dense", [False, True])
def test_sparse_gradients_also_where_a_rank_has_none(shared_job, sparse_as_dense):
    def use():
        table = torch.nn.Embedding.from_pretrained(torch.zeros(3, 2), freeze=False, sparse=True)
        optimizer = hvd.DistributedOptimizer(
            torch.optim.SGD(table.parameters(), 1), sparse_as_dense=sparse_as_dense
        )
        for rows in ([[0, 0], [1]], [[], [2]]):
            optimizer.zero_grad()
            if rows[hvd.rank()]:
                table(torch.tensor(rows[hvd.rank()])).sum().backward()
            optimizer.step()
            assert table.weight.grad.is_sparse != sparse_as_dense
        return table.weight[:, 0].tolist()

    assert shared_job(use) == [[-1, -0.5, -0.5]] * 2


@pytest.mark.parametrize("rows", [(5, 1, 0), (2, 2, 2)])
def test_sync_batch_norm_equals_batch_norm_on_the_whole_batch(shared_job, rows):
    def run(layer, batch, upstream):
        batch = batch.clone().requires_grad_()
        output = layer(batch).relu_()
        output.backward(upstream)
        return output, batch.grad

    def use():
        torch.manual_seed(0)
        batch, upstream = torch.randn(2, 6, 3, 4, 2, dtype=torch.float64) + 100
        for options in ({}, {"momentum": None}, {"affine": False, "track_running_stats": False}):
            alone = torch.nn.BatchNorm2d(3, **options).double()
            layer = hvd.SyncBatchNorm(3, **options).double()
            got = run(layer, batch.split(rows)[hvd.rank()], upstream.split(rows)[hvd.rank()])
            expected = [each.split(rows)[hvd.rank()] for each in run(alone, batch, upstream)]
            torch.testing.assert_close(list(got), expected)
            torch.testing.assert_close(layer.state_dict(), alone.state_dict())
            for ours, theirs in zip_strict(layer.parameters(), alone.parameters()):
                torch.testing.assert_close(hvd.allreduce(ours.grad, op=hvd.Sum), theirs.grad)
            torch.testing.assert_close(layer.eval()(batch), alone.eval()(batch))

        # Second derivatives, as a gradient penalty has them.
        def penalty_gradient(norm, inputs, weight):
            inputs = inputs.clone().requires_grad_()
            (slope,) = torch.autograd.grad(
                (norm.train()(inputs) * weight).sum(), inputs, create_graph=True
            )
            return torch.autograd.grad(slope.square().sum(), inputs)[0]

        got = penalty_gradient(
            layer, batch.split(rows)[hvd.rank()], upstream.split(rows)[hvd.rank()]
        )
        torch.testing.assert_close(
            got, penalty_gradient(alone, batch, upstream).split(rows)[hvd.rank()]
        )
        raised(ValueError, layer.train(), torch.ones(3), match=r"\[N, 3, ...\]")

    shared_job(use, size=3)


@pytest.mark.parametrize("name", ["fp16", "bf16"])
def test_the_reducer_casts_as_pytorch_does(shared_job, name):
    def use():
        compression = getattr(hvd.Compression, name)
        # Each 16-bit float, the points halfway between them, and the neighbours of those.
        upper = torch.arange(-(2**19), 2**19, dtype=torch.int32) << 12
        values = torch.stack([upper - 1, upper, upper + 1]).view(torch.float32)
        gradients = [values, values[:, ::7].double().t(), values.half(), values.bfloat16()]
        params = [torch.nn.Parameter(torch.zeros_like(each)) for each in gradients]
        optimizer = torch.optim.SGD(params, 0)
        optimizer = hvd.DistributedOptimizer(optimizer, compression=compression, op=hvd.Sum)
        torch.autograd.backward(params, gradients if hvd.rank() else [p.detach() for p in params])
        for param, gradient in zip_strict(params, gradients):
            expected = compression.decompress(*compression.compress(gradient))
            torch.testing.assert_close(param.grad, expected, rtol=0, atol=0, equal_nan=True)
        with pytest.warns(RuntimeWarning, match="NaN or infinite on rank 1"):
            optimizer.step()

    shared_job(use, size=2)


@pytest.mark.parametrize("size", [2, 3])
def test_adasum_combines_the_ranks_steps(shared_job, size):
    def adasum(a, b):
        dot = (a * b).sum()
        return (1 - dot / (2 * (a * a).sum())) * a + (1 - dot / (2 * (b * b).sum())) * b

    def use():
        torch.manual_seed(0)
        gradients = torch.randn(size, 300_001, dtype=torch.float64) + 0.5
        for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
            inputs = gradients.to(dtype)
            expected = functools.reduce(
                lambda a, b: adasum(a.double(), b.double()).to(a.dtype), inputs
            )
            got, slack = (
                hvd.allreduce(inputs[hvd.rank()], op=hvd.Adasum),
                1e-9 + 4 * torch.finfo(dtype).eps,
            )
            torch.testing.assert_close(got, expected, rtol=slack, atol=slack)
        raised(ValueError, hvd.allreduce, torch.arange(3), op=hvd.Adasum, match="no Adasum")

        weight = torch.nn.Parameter(torch.ones_like(expected))
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 2), op=hvd.Adasum)
        weight.backward(gradients[hvd.rank()])
        optimizer.step()
        torch.testing.assert_close(weight.detach(), 1 - 2 * expected)
        raised(AssertionError, optimizer.skip_synchronize)

    shared_job(use, size=size)


def test_replicas_that_differ_are_named(shared_job):
    def use():
        model = network(0)
        hvd.check_replicas(model)
        if hvd.rank() == 1:
            model[2].bias.data[3] += 1e-6
        error = raised(hvd.MismatchError, hvd.check_replicas, model, match='"2.bias" differ')
        assert (error.name, error.ranks) == ("2.bias", [1])
        raised(
            hvd.MismatchError, hvd.check_replicas, [weights(model)] * hvd.rank(), match="no such"
        )

        optimizer = hvd.DistributedOptimizer(sgd(model.parameters()), model.named_parameters())
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for batch in batches(2):
                clipped_step(model, optimizer, *batch)
        return [str(each.message).startswith("step 1: replicas of") for each in caught]

    assert shared_job(use, size=3) == [[True]] * 3
