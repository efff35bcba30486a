"""PyTorch's wrappers train on the back end as one process does."""

import torch
import torch.distributed as dist

from distributed_calls import SIZE, needs_torch


def train(make_model, wrap, make_batches):
    """Returns the model after steps on this rank's part of each batch, or on all without `wrap`."""
    torch.manual_seed(0)
    model, batches = make_model(), make_batches()
    wrapped = wrap(model) if wrap else model
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for batch in batches[:, dist.get_rank() :: SIZE] if wrap else batches:
        optimizer.zero_grad()
        wrapped(batch).square().mean().backward()
        optimizer.step()
    return model


def test_ddp_with_a_sparse_embedding(ranks):
    def check(rank):
        def weights(wrap):
            return train(
                lambda: torch.nn.Embedding(10, 3, sparse=True),
                wrap,
                lambda: torch.randint(10, (3, 4 * SIZE)),
            ).weight

        ddp = torch.nn.parallel.DistributedDataParallel
        torch.testing.assert_close(weights(ddp), weights(None))

    ranks(check)


@needs_torch("2.6")
def test_fully_shard(ranks):
    def shard(model):
        from torch.distributed.fsdp import fully_shard

        mesh = dist.init_device_mesh("cpu", [SIZE])
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
        return model

    def check(rank):
        def make_model():
            return torch.nn.Sequential(torch.nn.Linear(4, 7), torch.nn.Linear(7, 2))

        sharded, alone = (
            train(make_model, wrap, lambda: torch.randn(3, 2 * SIZE, 4)) for wrap in (shard, None)
        )
        found = [each.full_tensor() for each in sharded.parameters()]
        torch.testing.assert_close(found, list(alone.parameters()))

    ranks(check)
