"""torch.distributed with CUDA tensors, on the mocks. Only the ranks import PyTorch."""

from datetime import timedelta

import pytest

from jobs import ROOT, Job, wait_until
from roundel import _native

pytestmark = pytest.mark.skipif(not _native.nccl_built(), reason="this build has no NCCL")


@pytest.fixture(scope="module")
def ranks():
    """Runs `function(gpu, dist)` on two ranks, where `gpu` is the module `mock_torch_cuda`."""

    def call(function):
        import mock_torch_cuda as gpu

        if not gpu.dist.is_initialized():
            gpu.dist.init_process_group("roundel")
            # NCCL connects in the first call and the second makes a plan. Both wait for the GPU.
            for _ in range(2):
                gpu.dist.all_reduce(gpu.upload([0.0]))
        return function(gpu, gpu.dist)

    with Job(2, init=False, LD_LIBRARY_PATH=ROOT / "build/release/mocks") as job:
        yield lambda function: job.run(call, function)


@pytest.mark.parametrize(("how", "size"), [("blocking", 3), ("wait", 4), ("future", 5)])
def test_the_stream_waits_and_the_host_does_not(ranks, how, size):
    def check(gpu, dist):
        planned, negotiated = gpu.upload([1.0]), gpu.upload([1.0] * size)
        gate = gpu.current_stream().hold()
        for tensor in planned, negotiated, planned:
            if work := dist.all_reduce(tensor, async_op=how != "blocking"):
                (work.get_future() if how == "future" else work).wait()
        early = planned.item(), negotiated[0].item()
        gate.set()
        return early, gpu.download(planned)[0], gpu.download(negotiated)[0]

    assert ranks(check) == [((1, 1), 4, 2)] * 2


def test_the_stream_computes_on_until_it_waits(ranks):
    def check(gpu, dist):
        tensor, stream, other_group = gpu.upload([1.0]), gpu.current_stream(), dist.new_group()
        if dist.get_rank() == 1:
            gate = stream.hold()
        work = dist.all_reduce(tensor, async_op=True)
        if dist.get_rank() == 0:
            stream.synchronize()
        was_completed = work.is_completed()
        dist.all_reduce(gpu.torch.ones(1), group=other_group)
        if dist.get_rank() == 1:
            gate.set()
        wait_until(work.is_completed)
        return was_completed, tensor.item()

    assert ranks(check) == [(False, 2)] * 2


def test_each_stream_that_waits_follows_the_operation(ranks):
    def check(gpu, dist):
        tensor, gate, seen = gpu.upload([1.0]), gpu.current_stream().hold(), []
        work = dist.all_reduce(tensor, async_op=True)
        streams = [gpu.Stream(), gpu.Stream()]
        for stream in streams:
            with gpu.use_stream(stream):
                work.wait()
            stream.run(lambda: seen.append(tensor.item()))
        gate.set()
        for stream in streams:
            stream.synchronize()
        return seen

    assert ranks(check) == [[2, 2]] * 2


@pytest.mark.parametrize("has_waited", [False, True])
def test_a_wait_with_a_timeout_blocks_the_host(ranks, has_waited):
    def check(gpu, dist):
        tensor, gate = gpu.upload([1.0]), gpu.current_stream().hold()
        work = dist.all_reduce(tensor, async_op=True)
        if has_waited:
            work.wait()
        gpu.threading.Timer(0.05, gate.set).start()
        work.wait(timedelta(seconds=100))
        return tensor.item()

    assert ranks(check) == [2, 2]


def test_the_allocator_learns_of_the_stream_that_uses_each_tensor(ranks):
    def check(gpu, dist):
        own, parts = gpu.upload([dist.get_rank()]), [gpu.upload([9.0]), gpu.upload([9.0])]
        gpu.recorded.clear()
        dist.all_gather(parts, own, async_op=True).wait()
        assert {address for address, _ in gpu.recorded} == {t.data_ptr() for t in (own, *parts)}
        assert gpu.current_stream() not in {stream for _, stream in gpu.recorded}
        return [gpu.download(each) for each in parts]

    assert ranks(check) == [[[0], [1]]] * 2


def test_rooted_calls_and_transfers(ranks):
    def check(gpu, dist):
        rank = dist.get_rank()
        total, part, received = gpu.upload([1.0 + rank]), gpu.upload([0.0]), gpu.upload([0.0])
        dist.reduce(total, 1)
        parts = [gpu.upload([5.0]), total] if rank == 1 else None
        dist.scatter(part, parts, 1, async_op=True).wait()
        for work in dist.isend(part, 1 - rank), dist.irecv(received, 1 - rank):
            work.wait()
        return gpu.download(received)

    assert ranks(check) == [[3], [5]]


@pytest.mark.parametrize("how", ["blocking", "wait", "future"])
def test_a_cuda_graph_replays_a_call(ranks, how):
    def check(gpu, dist):
        tensor, graph = gpu.upload([1.0, 2.0]), gpu.Graph()
        with graph.capture():
            if work := dist.all_reduce(tensor, async_op=how != "blocking"):
                (work.get_future() if how == "future" else work).wait()
        captured = gpu.download(tensor)
        for _ in range(3):
            graph.replay()
        replayed = gpu.download(tensor)
        graph.reset()
        return captured, replayed

    assert ranks(check) == [([1, 2], [8, 16])] * 2
