"""PyTorch on a real GPU. scripts/gpu runs these."""

import copy

import pytest
import torch

import roundel.torch as hvd
from gpus import needs_gpu, own_device
from jobs import Job, raised

pytestmark = needs_gpu

LONG = 2_000_000_000
"""Clock cycles, which make about a second."""


@pytest.fixture(params=[1, 2], ids=["one_rank", "two_ranks"])
def on_ranks(request, shared_job):
    return lambda function: shared_job(lambda: function(own_device()), size=request.param)


def test_every_collective_gives_what_it_does_on_the_cpu(on_ranks):
    def program(device):
        splits = [2 + hvd.rank()] * hvd.size()
        calls = [
            lambda x: hvd.allreduce(x, op=hvd.Sum),
            lambda x: hvd.allreduce(x, op=hvd.Max),
            lambda x: hvd.allreduce(x.contiguous(memory_format=torch.channels_last)),
            lambda x: hvd.broadcast(x, hvd.size() - 1),
            lambda x: hvd.allgather(x),
            lambda x: hvd.allgather(x[: hvd.rank()]),
            lambda x: hvd.alltoall(x, splits)[0],
            lambda x: hvd.reducescatter(x),
        ]
        for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.int16):
            own = (torch.arange(7 * 3 * 4 * 5).view(7, 3, 4, 5) % 11 + 2 * hvd.rank()).to(dtype)
            for call in calls:
                result = call(own.to(device))
                assert result.device == device
                torch.testing.assert_close(result.cpu(), call(own), rtol=0, atol=0)

    on_ranks(program)


def test_float8_and_more_than_two_gibibytes(on_ranks):
    def program(device):
        own = torch.full([2], 1.0 + hvd.rank(), device=device).to(torch.float8_e4m3fn)
        assert hvd.broadcast(own, hvd.size() - 1).float().tolist() == [hvd.size()] * 2
        assert hvd.allgather(own).float().tolist() == [1, 1, 2, 2][: 2 * hvd.size()]
        large = torch.ones((1 << 31) + 3, dtype=torch.uint8, device=device)
        hvd.allreduce_(large, op=hvd.Sum)
        assert [each.item() for each in large.aminmax()] == [hvd.size()] * 2

    on_ranks(program)


def test_two_ranks_on_one_gpu_are_told_how_to_choose():
    def program():
        raised(hvd.MismatchError, hvd.allreduce, torch.ones(1, device="cuda:0"), match="set_device")

    with Job(2) as job:
        job.run(program)


def test_a_gather_does_not_wait_for_later_kernels(on_ranks):
    def program(device):
        tensor = torch.ones(3, device=device)
        hvd.allgather(tensor)
        hvd.barrier()
        handle = hvd.allgather_async(tensor)
        torch.cuda._sleep(4 * LONG)
        while not hvd.poll(handle):
            pass
        assert not torch.cuda.current_stream().query()
        assert hvd.synchronize(handle).sum().item() == 3 * hvd.size()

    on_ranks(program)


def test_a_reduction_runs_between_its_producer_and_its_consumer(on_ranks):
    def program(device):
        def pass_through(cycles):
            with torch.cuda.stream(producer):
                tensor = torch.zeros(1 << 20, device=device)
                torch.cuda._sleep(cycles)
                handle = hvd.allreduce_async_(tensor.add_(1), op=hvd.Sum, postscale_factor=2)
            total = hvd.synchronize(handle).mean()
            return torch.cuda.current_stream().query(), total.item()

        producer = torch.cuda.Stream()
        pass_through(1)  # Loading a kernel, as making a communicator, may wait for the device.
        assert pass_through(LONG) == (False, 2 * hvd.size())

    on_ranks(program)


def test_memory_that_is_dropped_at_once_is_not_reused_too_early(on_ranks):
    def program(device):
        torch.cuda._sleep(LONG // 10)
        results = []
        for step in range(50):
            results.append(hvd.allgather(torch.full([1 << 18], step, device=device)))
            torch.full([hvd.size() << 18], -1, device=device)
            torch.full([1 << 18], -1, device=device)
        assert [each.unique().tolist() for each in results] == [[step] for step in range(50)]

    on_ranks(program)


def test_training_matches_one_process_and_never_waits_for_the_gpu(on_ranks):
    def program(device):
        torch.manual_seed(0)
        layers = [torch.nn.Linear(512, 512) for _ in range(4)]
        model = torch.nn.Sequential(*layers).double().to(device)
        alone = copy.deepcopy(model)
        hvd.broadcast_parameters(model.state_dict(), 0)
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1, 0.9))
        reference = torch.optim.SGD(alone.parameters(), 0.1, 0.9)
        batches = torch.randn(6, hvd.size(), 8, 512, dtype=torch.float64).to(device)

        def step(network, its_optimizer, batch):
            its_optimizer.zero_grad()
            network(batch).square().mean().backward()
            its_optimizer.step()

        for batch in batches[:-1]:
            step(model, optimizer, batch[hvd.rank()])
        torch.cuda._sleep(LONG)
        step(model, optimizer, batches[-1, hvd.rank()])
        assert not torch.cuda.current_stream().query()
        for batch in batches:
            step(alone, reference, batch)
        torch.testing.assert_close(model.state_dict(), alone.state_dict())
        hvd.broadcast_optimizer_state(optimizer, 0)
        assert {each["momentum_buffer"].device for each in optimizer.state.values()} == {device}

    on_ranks(program)


def test_sparse_tensors_and_batch_norm(on_ranks):
    def program(device):
        sparse = torch.eye(3, device=device).to_sparse()
        total = hvd.sparse_allreduce_async(sparse, "sparse", hvd.Sum)().to_dense()
        torch.testing.assert_close(total, hvd.size() * torch.eye(3, device=device))
        torch.manual_seed(0)
        batches = torch.randn(hvd.size(), 6, 3).to(device)
        expected = torch.nn.BatchNorm1d(3).to(device)(batches.flatten(0, 1)).view_as(batches)
        own = hvd.SyncBatchNorm(3).to(device)(batches[hvd.rank()])
        torch.testing.assert_close(own, expected[hvd.rank()])

    on_ranks(program)


def test_an_abort_ends_a_kernel_that_waits_for_a_peer(on_ranks):
    def program(device):
        tensor = hvd.allreduce(torch.ones(1, device=device))
        hvd.barrier()
        torch.cuda._sleep(LONG if hvd.rank() == 0 else 1)
        hvd.allreduce_(tensor)
        hvd.store.add("launched", 1)
        if hvd.rank() == 0:
            while hvd.store.get("launched") < hvd.size():
                pass
            hvd.abort("on purpose")
        raised(hvd.AbortedError, hvd.barrier, match="on purpose")
        hvd.reset()
        assert hvd.allreduce(torch.ones(1, device=device), op=hvd.Sum).item() == hvd.size()

    on_ranks(program)
