"""The Python extension and lost ranks, with arrays in the memory of the mock for CUDA."""

import ctypes
import importlib.util
import math
import signal
import sys
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import roundel
import roundel.numpy as hvd
from jobs import ROOT, Job, environment, kept, raised, run
from package import copy_package
from roundel import _native
from roundel._collectives import Collectives
from roundel._native import DTYPE_NAMES
from roundel._numpy_adapter import NumpyAdapter
from roundel._store import Store

MOCKS = ROOT / "build/release/mocks"
NOT_READY = 600

pytestmark = pytest.mark.skipif(not _native.nccl_built(), reason="this build has no NCCL")


class OnGpu(np.ndarray):
    pass


class MockAdapter(NumpyAdapter):
    """Does for the mock what the adapter for PyTorch does for a GPU.

    As there, work is on the default stream, whose handle is 0, and an empty tensor has no address.
    """

    def __init__(self):
        self.cuda = ctypes.CDLL("libcuda.so.1")
        self.context, self.stream = ctypes.c_void_p(), ctypes.c_void_p()
        self.cuda.cuDevicePrimaryCtxRetain(ctypes.byref(self.context), hvd.rank())
        self.cuda.cuCtxPushCurrent_v2(self.context)
        self.has_memory = True

    def to_input(self, value):
        return value

    def view(self, tensor, to_be_overwritten):
        address, *layout = super().view(tensor, to_be_overwritten)
        if not isinstance(tensor, OnGpu):
            return (address, *layout)
        return (address if tensor.size else 0, *layout, hvd.rank())

    def current_stream(self, gpu):
        return SimpleNamespace(cuda_stream=self.stream.value or 0)

    def empty_on(self, stream, dtype, shape):
        if not self.has_memory:
            raise MemoryError("the GPU is full")
        return self.upload(np.zeros(shape, DTYPE_NAMES[dtype]))

    def upload(self, values):
        values, address = np.array(values), ctypes.c_void_p()
        self.cuda.cuCtxPushCurrent_v2(self.context)
        self.cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(values.nbytes + 1))
        self.cuda.cuCtxPopCurrent_v2(None)
        memory = (ctypes.c_char * values.nbytes).from_address(address.value)
        array = OnGpu(values.shape, values.dtype, memory)
        array[...] = values
        return array

    def download(self, array):
        self.cuda.cuStreamSynchronize(self.stream)
        return array.tolist()

    def hold_stream(self):
        """Until the event is set."""
        gate = threading.Event()
        self.callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: gate.wait())
        self.cuda.cuLaunchHostFunc(self.stream, self.callback, None)
        return gate


class MockGraph:
    """Like `torch.cuda.CUDAGraph`, it captures the adapter's current stream."""

    def __init__(self, gpu):
        self.gpu, self.instance = gpu, ctypes.c_void_p()

    def capture_begin(self):
        # The default stream cannot be captured.
        self.gpu.cuda.cuStreamCreateWithPriority(ctypes.byref(self.gpu.stream), 1, 0)
        self.gpu.cuda.cuStreamBeginCapture_v2(self.gpu.stream, 0)

    def capture_end(self):
        graph, cuda = ctypes.c_void_p(), self.gpu.cuda
        cuda.cuStreamEndCapture(self.gpu.stream, ctypes.byref(graph))
        cuda.cuGraphInstantiateWithFlags(ctypes.byref(self.instance), graph, ctypes.c_uint64())
        cuda.cuGraphDestroy(graph)

    def replay(self):
        self.gpu.cuda.cuGraphLaunch(self.instance, self.gpu.stream)


def on_gpu():
    if "gpu" not in kept:
        kept["gpu"] = MockAdapter()
    return kept["gpu"], Collectives(kept["gpu"])


@pytest.fixture
def on_two_ranks(shared_job):
    return lambda function: shared_job(function, LD_LIBRARY_PATH=MOCKS)


def test_a_call_leaves_the_waiting_to_the_stream_unless_it_has_a_timeout(on_two_ranks):
    def program():
        gpu, collectives = on_gpu()
        tensor = gpu.upload([1.0 + hvd.rank()])
        gate = gpu.hold_stream()
        collectives.allreduce_(tensor, name="w", op=hvd.Sum)
        hvd.synchronize(collectives.allreduce_async_(tensor, name="w", op=hvd.Sum))
        early = tensor.item(), gpu.cuda.cuStreamQuery(gpu.stream)
        threading.Timer(0.05, gate.set).start()
        collectives.allreduce_(tensor, name="w", op=hvd.Sum, timeout=math.inf)
        return early, tensor.item()

    assert on_two_ranks(program) == [((1, NOT_READY), 12), ((2, NOT_READY), 12)]


def test_the_framework_allocates_outputs_and_its_error_is_raised(on_two_ranks):
    def program():
        gpu, collectives = on_gpu()
        rank = hvd.rank()
        tensor = gpu.upload([10 * rank + i for i in range(3)])
        gathered = hvd.synchronize(collectives.allgather_async(tensor[: rank + 1]))
        swapped, splits = collectives.alltoall(tensor, [0, 3])
        gpu.has_memory = rank == 0
        if rank == 0:
            assert gpu.download(collectives.allgather(tensor)) == [0, 1, 2, 10, 11, 12]
        else:
            raised(MemoryError, collectives.allgather, tensor, match="the GPU is full")
        gpu.has_memory = True
        assert type(gathered) is type(swapped) is OnGpu
        return gpu.download(gathered), gpu.download(swapped), splits.tolist()

    assert on_two_ranks(program) == [
        ([0, 10, 11], [], [0, 0]),
        ([0, 10, 11], [0, 1, 2, 10, 11, 12], [3, 3]),
    ]


def test_the_runtimes_own_thread_allocates_while_the_program_polls(on_two_ranks):
    def program():
        gpu, collectives = on_gpu()
        tensor = gpu.upload([1.0, 2.0])
        handle = collectives.grouped_allgather_async([tensor[: hvd.rank()], tensor[:0]])
        while not hvd.poll(handle):
            pass
        return [gpu.download(each) for each in hvd.synchronize(handle)]

    assert on_two_ranks(program) == [[[1], []]] * 2


def test_what_needs_one_device_or_the_cpu_says_so(on_two_ranks):
    def program():
        gpu, collectives = on_gpu()
        tensor = gpu.upload([1.0])
        raised(
            ValueError, collectives.grouped_allreduce_, [tensor, np.ones(1)], match="same device"
        )
        raised(ValueError, Store(gpu).set, "key", tensor, match="move it to the CPU")
        own = tensor if hvd.rank() else np.ones(1)
        return str(raised(hvd.MismatchError, collectives.allreduce_, own, name="w"))

    for message in on_two_ranks(program):
        assert message.startswith('allreduce "w": devices differ: rank 0')


@pytest.mark.parametrize(
    ("number", "cause"), [(signal.SIGKILL, "died"), (signal.SIGSTOP, "froze")], ids=str
)
def test_a_rank_that_is_lost_in_the_middle_of_a_kernel_is_named(number, cause):
    def launch():
        gpu, collectives = on_gpu()
        if hvd.rank() == 1:
            gpu.hold_stream()
        kept["handle"] = collectives.allreduce_async_(gpu.upload([1.0]), name="w")
        hvd.allreduce(1)

    def outcome():
        error = raised(hvd.PeerError, hvd.synchronize, kept["handle"], timeout=1000)
        hvd.shutdown()
        return str(error), error.ranks

    timeouts = {"ROUNDEL_PEER_TIMEOUT": 2} if number == signal.SIGSTOP else {}
    with Job(2, LD_LIBRARY_PATH=MOCKS, **timeouts) as job:
        job.run(launch)
        job.start(outcome, ranks=[0])
        job.signal(1, number)
        [(message, ranks)] = job.results([0])
    assert message.startswith('allreduce "w": rank 1 (')
    assert cause in message
    assert list(ranks) == [1]


def capture_a_round():
    """Captures a reduction of two gradients, as PyTorch's binding would, and keeps the graph."""
    gpu, collectives = on_gpu()
    # The real PyTorch would load the real NCCL, so the module gets a substitute.
    stream = mock.Mock(query=lambda: gpu.cuda.cuStreamQuery(gpu.stream) != NOT_READY)
    cuda = SimpleNamespace(CUDAGraph=MockGraph, current_stream=lambda: stream)
    path = Path(roundel.__file__).parent / "torch/_graphs.py"
    graphs = importlib.util.module_from_spec(importlib.util.spec_from_file_location("graphs", path))
    with mock.patch.dict(sys.modules, torch=SimpleNamespace(cuda=cuda)):
        graphs.__loader__.exec_module(graphs)
    reducer = _native.reducer_create(collectives._framework, "step")
    options = (hvd.Sum, 1, 1), 0, _native.NO_COMPRESSION
    indices = tuple(_native.reducer_add(reducer, name, *options) for name in "ab")
    gradients = kept["gradients"] = gpu.upload([1.0]), gpu.upload([2.0, 3.0])
    graph = kept["graph"] = MockGraph(gpu)
    graph.capture_begin()
    graphs.watch_capture()
    _native.reducer_ready(reducer, indices, gradients, (0, False))
    _native.reducer_agree(reducer, ())
    _native.reducer_finish(reducer)
    graph.capture_end()


def test_a_replay_raises_once_a_rank_is_killed():
    def replay_twice():
        kept["graph"].replay()
        kept["graph"].replay()
        hvd.barrier()
        return [each.tolist() for each in kept["gradients"]]

    def replay_and_read():
        kept["graph"].replay()
        hvd.store.set("replayed", 1)
        kept["gpu"].download(kept["gradients"][0])  # Blocks, as `loss.item()` does.
        return list(raised(hvd.PeerError, kept["graph"].replay).ranks)

    with Job(2, LD_LIBRARY_PATH=MOCKS) as job:
        job.run(capture_a_round)
        assert job.run(replay_twice) == [[[4], [8, 12]]] * 2
        job.start(replay_and_read, ranks=[0])
        job.run(lambda: hvd.store.get("replayed"), ranks=[1])
        job.signal(1, signal.SIGKILL)
        assert job.results([0]) == [[1]]


def test_a_barrier_keeps_its_timeout_while_a_replay_is_held_up():
    def program():
        gate = kept["gpu"].hold_stream()
        kept["graph"].replay()
        raised(hvd.CollectiveTimeoutError, hvd.barrier, timeout=0.05)
        gate.set()
        hvd.reset()
        hvd.barrier()
        return kept["gradients"][0].item()

    with Job(2, LD_LIBRARY_PATH=MOCKS) as job:
        job.run(capture_a_round)
        assert job.run(program) == [2, 2]


def test_a_graph_from_before_a_reset_is_refused():
    def abort_and_reset():
        hvd.abort("on purpose")
        raised(hvd.AbortedError, kept["graph"].replay)
        hvd.reset()
        raised(RuntimeError, kept["graph"].replay, match="capture it again")

    with Job(2, LD_LIBRARY_PATH=MOCKS) as job:
        job.run(capture_a_round)
        job.run(abort_and_reset)


FIRST_CUDA_TENSOR = """if True:
    import numpy as np, roundel.numpy as hvd, types
    from roundel import _collectives, _native, _numpy_adapter

    class Adapter(_numpy_adapter.NumpyAdapter):
        view = lambda *arguments: (*_numpy_adapter.NumpyAdapter.view(*arguments), 0)
        current_stream = lambda *_: types.SimpleNamespace(cuda_stream=0)

    hvd.init()
    try:
        _collectives.Collectives(Adapter()).allreduce_(np.ones(1))
    except Exception as error:
        print(error, _native.nccl_built() > 0, hvd.allreduce(2), sep="; ")
"""


@pytest.mark.parametrize(
    ("broken", "message"),
    [("libcuda.so.1", "cannot load the CUDA driver"), ("libnccl.so.2", "cannot load NCCL")],
)
def test_a_missing_library_is_named_and_the_cpu_still_works(broken, message, tmp_path):
    copy_package(tmp_path)
    (tmp_path / broken).touch()
    env = environment(LD_LIBRARY_PATH=f"{tmp_path}:{MOCKS}")
    output = run(sys.executable, "-c", FIRST_CUDA_TENSOR, env=env, cwd=tmp_path).stdout
    assert message in output
    assert output.endswith("; True; 2.0\n")


def test_the_nccl_that_pip_has_installed_is_found(tmp_path):
    copy_package(tmp_path)
    (tmp_path / "libnccl.so.2").touch()  # It hides any NCCL of this machine.
    (tmp_path / "nvidia/nccl").mkdir(parents=True)
    (tmp_path / "nvidia/nccl/lib").symlink_to(MOCKS)
    env = environment(LD_LIBRARY_PATH=f"{tmp_path}:{MOCKS}")
    output = run(sys.executable, "-c", FIRST_CUDA_TENSOR, env=env, cwd=tmp_path).stdout
    assert "its memory is not CUDA's" in output


def test_a_wheel_without_the_plugin_says_so_and_the_cpu_still_works(tmp_path):
    copy_package(tmp_path, "*_nccl.so")
    output = run(sys.executable, "-c", FIRST_CUDA_TENSOR, cwd=tmp_path).stdout
    assert "built without NCCL" in output
    assert output.endswith("; False; 2.0\n")
