"""Training on several ranks, against one process that sees the same global batches."""

import torch

import roundel.torch as hvd


def network(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(20, 32), torch.nn.Tanh(), torch.nn.Linear(32, 10))


def batches(steps):
    generator = torch.Generator().manual_seed(1)
    for _ in range(steps):
        yield (
            torch.randn(48, 20, generator=generator),
            torch.randint(10, (48,), generator=generator),
        )


def loss_of(model, images, labels):
    return torch.nn.functional.cross_entropy(model(images), labels)


def own(tensor):
    return tensor[hvd.rank() :: hvd.size()]


def clip(model):
    assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0.1, "it should have clipped"


def plain_step(model, optimizer, images, labels):
    optimizer.zero_grad()
    loss_of(model, images, labels).backward()
    optimizer.step()


def clipped_step(model, optimizer, images, labels):
    optimizer.zero_grad()
    loss_of(model, images, labels).backward()
    clip(model)
    optimizer.step()


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.01)


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def count_storages(model):
    return len({param.grad.untyped_storage().data_ptr() for param in model.parameters()})


def is_distributed(optimizer):
    return hasattr(optimizer, "no_sync")


def outcome(model, alone):
    """The distributed weights, and how far they are from those of one process."""
    return weights(model).numpy().tobytes(), (weights(model) - weights(alone)).abs().max().item()


def train_both_ways(
    step=plain_step, reference_step=None, make=sgd, steps=5, build=network, **options
):
    alone, model = build(0), build(hvd.rank())
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    plain = make(alone.parameters())
    distributed = hvd.DistributedOptimizer(
        make(model.parameters()), model.named_parameters(), **options
    )
    for images, labels in batches(steps):
        (reference_step or step)(alone, plain, images, labels)
        step(model, distributed, own(images), own(labels))
    assert (weights(alone) - weights(build(0))).abs().max() > 0.003, "it should have trained"
    return outcome(model, alone)


def assert_like_one_process(results, tolerance=1e-6):
    assert len({bits for bits, _ in results}) == 1
    assert results[0][1] <= tolerance
