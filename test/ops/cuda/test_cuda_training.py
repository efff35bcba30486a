"""Training on a real GPU: allocators, compilers, CUDA graphs and faults. scripts/gpu runs these."""

import importlib
import os
import signal
import sys
import time

import cloudpickle
import pytest
import torch
import torch.distributed as dist

import gpus
import roundel
import roundel.torch as hvd
from gpus import needs_gpu, own_device
from jobs import Job, kept, raised
from training import count_storages, weights

pytestmark = needs_gpu


def make_model(device):
    torch.manual_seed(0)
    sizes = [(32, 1024), (1024, 1024), (1024, 1024), (1024, 1)]
    layers = [each for size in sizes for each in (torch.nn.Linear(*size), torch.nn.Tanh())]
    return torch.nn.Sequential(*layers).to(device)


def make_optimizer(model, **options):
    plain = torch.optim.SGD(model.parameters(), 0.01, momentum=0.5)
    return hvd.DistributedOptimizer(plain, model.named_parameters(), **options)


def make_batches(device, steps):
    """Indexed by step, then by rank."""
    torch.manual_seed(1)
    return torch.randn(steps, hvd.size(), 8, 32).to(device)


def step(forward, optimizer, batch):
    optimizer.zero_grad()
    (forward(batch) - 0.5).square().mean().backward()
    optimizer.step()


def assert_like_one_process(model, batches, tolerance=1e-5):
    alone = make_model(batches.device)
    optimizer = torch.optim.SGD(alone.parameters(), 0.01, momentum=0.5)
    for batch in batches:
        step(alone, optimizer, batch)
    torch.testing.assert_close(weights(model), weights(alone), rtol=0, atol=tolerance)
    hvd.check_replicas(model)


def train(compile_mode=None, tolerance=1e-5, **options):
    device = own_device()
    model, batches = make_model(device), make_batches(device, 10)
    forward = torch.compile(model, mode=compile_mode) if compile_mode else model
    optimizer = make_optimizer(model, **options)
    for batch in batches:
        step(forward, optimizer, batch[hvd.rank()])
    assert_like_one_process(model, batches, tolerance)


def test_four_ranks(shared_job):
    shared_job(train, size=4)


@pytest.mark.parametrize("allocator", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_other_allocators(allocator):
    def program():
        train()
        own = torch.full([1 + hvd.rank()], hvd.rank(), device=own_device())
        assert hvd.allgather(own).tolist() == [0, 1, 1]

    with Job(2, PYTORCH_CUDA_ALLOC_CONF=allocator) as job:
        job.run(program)


def test_gradients_that_are_kept_are_views_of_their_bucket(shared_job):
    def program():
        device = own_device()
        model, batches = make_model(device), make_batches(device, 10)
        optimizer = make_optimizer(model)
        for batch in batches:
            optimizer.zero_grad(set_to_none=False)
            (model(batch[hvd.rank()]) - 0.5).square().mean().backward()
            optimizer.step()
        assert count_storages(model) == 1
        assert_like_one_process(model, batches)

    shared_job(program)


def test_compression(shared_job):
    shared_job(lambda: train(tolerance=1e-3, compression=hvd.Compression.fp16))


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_compiled_model_and_a_compiled_collective(shared_job, mode):
    def program():
        train(mode)
        total = torch.compile(
            lambda x: hvd.allreduce(x + 1, op=hvd.Sum) * 2, fullgraph=True, mode=mode
        )
        for value in range(4):
            result = total(torch.full([3], float(value), device=own_device()))
            assert result.tolist() == [4 * (value + 1)] * 3

    shared_job(program)


def capture_step(model, batches):
    """Warms up on all batches but the last, and returns a graph of one step and its input."""
    optimizer, given = make_optimizer(model), batches[-1, hvd.rank()].clone()
    warm_up = torch.cuda.Stream()
    warm_up.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(warm_up):
        for batch in batches[:-1]:
            step(model, optimizer, batch[hvd.rank()])
    torch.cuda.current_stream().wait_stream(warm_up)
    graph = torch.cuda.CUDAGraph()
    optimizer.zero_grad()
    with torch.cuda.graph(graph):
        step(model, optimizer, given)
    kept["optimizer"] = optimizer  # The graph uses its momentum buffers.
    return graph, given


@pytest.mark.parametrize("warm_up", [1, 4])
def test_a_whole_step_in_a_cuda_graph(shared_job, warm_up):
    def program():
        device = own_device()
        model, batches = make_model(device), make_batches(device, 10)
        graph, given = capture_step(model, batches[: warm_up + 1])
        for batch in batches[warm_up:]:
            given.copy_(batch[hvd.rank()])
            graph.replay()
        hvd.barrier()
        assert_like_one_process(model, batches)

    shared_job(program)


def test_all_ranks_skip_the_step_in_which_one_overflows(shared_job):
    def program():
        device = own_device()
        model, scaler = make_model(device), torch.amp.GradScaler(device.type, init_scale=8.0)
        optimizer = hvd.DistributedOptimizer(torch.optim.AdamW(model.parameters(), fused=True))
        for number, batch in enumerate(make_batches(device, 8)):
            optimizer.zero_grad()
            with torch.autocast(device.type, torch.float16):
                loss = model(batch[hvd.rank()]).float().mean()
            scaler.scale(loss * (torch.inf if (number, hvd.rank()) == (6, 0) else 1)).backward()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            scaler.step(optimizer)
            scaler.update()
        hvd.check_replicas(model)
        return scaler.get_scale(), weights(model).isfinite().all().item()

    assert shared_job(program) == [(4, True)] * 2


@pytest.mark.parametrize("wrapper", ["ddp", "ddp in a graph", "fully_shard"])
def test_the_wrappers_of_torch_distributed(wrapper):
    def program():
        device = own_device()
        dist.init_process_group("roundel")
        model, batches = make_model(device), make_batches(device, 16)
        if wrapper == "fully_shard":
            from torch.distributed.fsdp import fully_shard

            whole = make_model(device)
            train_wrapped(model, fully_shard(model), batches)
            whole.load_state_dict({k: v.full_tensor() for k, v in model.state_dict().items()})
            return assert_like_one_process(whole, batches)
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda.current_stream().wait_stream(torch.cuda.default_stream())
            wrapped = torch.nn.parallel.DistributedDataParallel(model)
            # PyTorch prescribes eleven steps before a capture.
            optimizer = train_wrapped(model, wrapped, batches[:11])
        torch.cuda.synchronize()
        given, graph = batches[0, hvd.rank()].clone(), torch.cuda.CUDAGraph()
        if wrapper == "ddp in a graph":
            optimizer.zero_grad()
            with torch.cuda.graph(graph):
                step(wrapped, optimizer, given)
        for batch in batches[11:]:
            given.copy_(batch[hvd.rank()])
            step(wrapped, optimizer, given) if wrapper == "ddp" else graph.replay()
        dist.barrier()
        return assert_like_one_process(model, batches)

    def train_wrapped(model, wrapped, batches):
        optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.5)
        if wrapper != "fully_shard":
            hvd.guard_ddp(wrapped, optimizer)
        for batch in batches:
            step(wrapped, optimizer, batch[hvd.rank()])
        return optimizer

    with Job(2) as job:
        job.run(program)


def test_a_wait_of_torch_distributed_does_not_block_the_host():
    def program():
        tensor = torch.ones(4, device=own_device())
        dist.init_process_group("roundel")
        for _ in range(3):
            dist.all_reduce(tensor, async_op=True).wait()
        torch.cuda._sleep(3_000_000_000)
        dist.all_reduce(tensor, async_op=True).wait()
        return torch.cuda.current_stream().query(), tensor.tolist()

    with Job(2) as job:
        assert job.run(program) == [(False, [16] * 4)] * 2


@pytest.mark.parametrize("in_graph", [False, True])
def test_a_rank_that_is_killed_in_a_step_is_named(in_graph):
    def prepare():
        device = own_device()
        model, batches = make_model(device), make_batches(device, 6)
        if in_graph:
            kept["graph"], kept["input"] = capture_step(model, batches)
        optimizer = kept["optimizer"] if in_graph else make_optimizer(model)

        def one_step():
            kept["graph"].replay() if in_graph else step(model, optimizer, batches[0, hvd.rank()])
            weights(model).sum().item()

        for _ in range(5):
            one_step()
        kept["step"] = one_step

    def go_on():
        return list(raised(hvd.PeerError, lambda: [kept["step"]() for _ in range(3)]).ranks)

    with Job(3) as job:
        job.run(prepare)
        job.start(go_on, ranks=[0, 1])
        time.sleep(0.5)  # Lets their kernels start, although the result is the same without.
        job.signal(2, signal.SIGKILL)
        assert job.results([0, 1]) == [[2], [2]]


@pytest.mark.parametrize("in_steady_step", [False, True])
def test_a_rank_whose_stream_is_stuck_is_named(in_steady_step):
    def program():
        device = own_device()
        model, batch = make_model(device), make_batches(device, 1)[0, hvd.rank()]
        optimizer = make_optimizer(model)

        def work():
            step(model, optimizer, batch) if in_steady_step else hvd.allreduce(batch)
            hvd.barrier()

        for _ in range(5):
            work()
        torch.cuda._sleep(30_000_000_000 * hvd.rank() + 1)
        return list(raised(hvd.HorovodInternalError, work).ranks)

    with Job(2, ROUNDEL_NCCL_TIMEOUT=8) as job:
        assert job.run(program) == [[1], [1]]


def test_an_elastic_job_survives_a_kill():
    def program():
        hvd.init()
        device = own_device()
        weight = torch.nn.Linear(1, 1, bias=False).to(device)
        torch.nn.init.zeros_(weight.weight)
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(weight.parameters(), 0.5))

        @hvd.elastic.run
        def count(state):
            while state.steps < 30:
                if (state.steps, hvd.rank(), hvd.size()) == (13, 0, 3):
                    os.kill(os.getpid(), signal.SIGKILL)
                optimizer.zero_grad()
                weight(torch.full([1], -2.0, device=device)).sum().backward()
                optimizer.step()
                state.steps += 1
                if state.steps % 5 == 0:
                    state.commit()

        count(hvd.elastic.TorchState(weight, optimizer, steps=0))
        return weight.weight.item()

    cloudpickle.register_pickle_by_value(gpus)
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    hosts = "127.0.0.2:1,127.0.0.3:1,127.0.0.4:1"
    assert roundel.run(program, num_proc=3, min_num_proc=2, hosts=hosts) == pytest.approx([30, 30])


@pytest.mark.parametrize(
    ("wrapper", "fault"), [("ddp", "kill"), ("fsdp", "kill"), ("ddp", "stuck GPU")]
)
def test_a_respawn_leaves_no_trace(wrapper, fault, monkeypatch):
    def program(fault):
        dist.init_process_group("roundel")
        torch.cuda.set_device(device := own_device())
        model = torch.nn.Sequential(torch.nn.Dropout(0.1), make_model(device))
        if wrapper == "ddp":
            model = torch.nn.parallel.DistributedDataParallel(model)
        else:
            importlib.import_module("torch.distributed.fsdp").fully_shard(model)
        optimizer = torch.optim.Adam(model.parameters())
        batches = make_batches(device, 20)[:, hvd.rank()]

        @hvd.elastic.run
        def train(state):
            while state.step < len(batches):
                if fault and (state.step, os.environ["ROUNDEL_WORKER"]) == (13, "0"):
                    os.kill(os.getpid(), signal.SIGKILL) if fault == "kill" else stall()
                step(model, optimizer, batches[state.step])
                state.step += 1
                state.commit()

        def stall():
            torch.cuda._sleep(600_000_000_000)

        train(hvd.elastic.TorchState(model, optimizer, step=0))
        last = [*model.parameters()][-2].detach()
        return (last if wrapper == "ddp" else last.to_local()).tolist()

    cloudpickle.register_pickle_by_value(gpus)
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    monkeypatch.setenv("ROUNDEL_NCCL_TIMEOUT", "8")
    options = {"num_proc": 2, "respawn": 1, "hosts": "127.0.0.2:1,127.0.0.3:1"}
    assert roundel.run(program, [fault], **options) == roundel.run(program, [None], **options)
