"""Stands in for `torch.cuda` in a rank, with the streams, events and memory of the mock for CUDA.

Import it before `torch`.
"""

import contextlib
import ctypes
import importlib.util
import threading
from pathlib import Path
from typing import TypeVar

# Roundel must find the mock under NCCL's name, while PyTorch needs all symbols of the real one.
ctypes.CDLL("libnccl.so.2")
for folder in importlib.util.find_spec("nvidia.nccl").submodule_search_locations:
    ctypes.CDLL(Path(folder, "lib/libnccl.so.2"), ctypes.RTLD_GLOBAL)

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

_NON_BLOCKING = 1

cuda = ctypes.CDLL("libcuda.so.1")
_local = threading.local()


def _call(name, *arguments):
    """Calls the driver in the context of this rank's GPU, and returns its status."""
    context = ctypes.c_void_p()
    cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), dist.get_rank())
    cuda.cuCtxPushCurrent_v2(context)
    status = getattr(cuda, name)(*arguments)
    cuda.cuCtxPopCurrent_v2(None)
    return status


def _check(name, *arguments):
    assert _call(name, *arguments) == 0, name


def _own_device():
    return torch.device("cuda", dist.get_rank())


class Stream:
    def __init__(self, device=None):
        self.device, self.handle = _own_device(), ctypes.c_void_p()
        _check("cuStreamCreateWithPriority", ctypes.byref(self.handle), _NON_BLOCKING, 0)
        self.cuda_stream = self.handle.value

    def wait_event(self, event):
        if event.handle:
            _check("cuStreamWaitEvent", self.handle, event.handle, 0)

    def wait_stream(self, other):
        event = Event()
        event.record(other)
        self.wait_event(event)

    def synchronize(self):
        _check("cuStreamSynchronize", self.handle)

    def run(self, function):
        """Enqueues the function, as PyTorch would a kernel."""
        callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: function())
        vars(self).setdefault("callbacks", []).append(callback)
        _check("cuLaunchHostFunc", self.handle, callback, None)

    def hold(self):
        """Until the returned event is set."""
        gate = threading.Event()
        self.run(gate.wait)
        return gate


class Event:
    """As in PyTorch, an event that was never recorded counts as reached."""

    def __init__(self):
        self.handle = ctypes.c_void_p()

    def record(self, stream):
        _check("cuEventCreate", ctypes.byref(self.handle), 2)
        _check("cuEventRecord", self.handle, stream.handle)

    def query(self):
        return not self.handle or _call("cuEventQuery", self.handle) == 0

    def synchronize(self):
        stream = Stream()
        stream.wait_event(self)
        stream.synchronize()


class Graph:
    def __init__(self):
        self._instance, self._stream = ctypes.c_void_p(), Stream()

    @contextlib.contextmanager
    def capture(self):
        graph = ctypes.c_void_p()
        _check("cuStreamBeginCapture_v2", self._stream.handle, 0)
        with use_stream(self._stream):
            yield
        _check("cuStreamEndCapture", self._stream.handle, ctypes.byref(graph))
        _check(
            "cuGraphInstantiateWithFlags", ctypes.byref(self._instance), graph, ctypes.c_uint64()
        )
        _check("cuGraphDestroy", graph)

    def replay(self):
        _check("cuGraphLaunch", self._instance, current_stream().handle)

    def reset(self):
        _check("cuGraphExecDestroy", self._instance)


class Future(torch.futures.Future[TypeVar("Result")]):
    """Like a future with devices, makes the stream of whoever waits follow that of its result."""

    def __init__(self, devices):
        super().__init__()

    def set_result(self, result):
        result[0].ready = Event()
        result[0].ready.record(current_stream())
        super().set_result(result)


def _wait_for_future(future, plain=torch.Future.wait):
    """Belongs to the base class, because a future that passes through C++ loses its subclass."""
    result = plain(future)
    current_stream().wait_event(result[0].ready)
    return result


class OnGpu(torch.Tensor):
    is_cuda, is_cpu = True, False
    device = property(lambda _: _own_device())

    def get_device(self):
        return dist.get_rank()

    def record_stream(self, stream):
        recorded.append((self.data_ptr(), stream))


recorded = []
"""The address and the stream of each call of `record_stream`."""


def upload(values):
    source, address = torch.tensor(values, dtype=torch.float32), ctypes.c_void_p()
    _check("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(source.nbytes))
    memory = (ctypes.c_char * source.nbytes).from_address(address.value)
    return torch.frombuffer(memory, dtype=source.dtype).copy_(source).as_subclass(OnGpu)


def download(tensor):
    current_stream().synchronize()
    return tensor.tolist()


def current_stream(device=None):
    if not hasattr(_local, "stream"):
        _local.stream = Stream()
    return _local.stream


@contextlib.contextmanager
def use_stream(stream):
    previous, _local.stream = current_stream(), stream
    try:
        yield
    finally:
        _local.stream = previous


torch.cuda.Stream, torch.cuda.Event, torch.futures.Future = Stream, Event, Future
torch.Future.wait = _wait_for_future
torch.cuda.current_stream, torch.cuda.stream = current_stream, use_stream
# Only the patch of `torch.cuda.CUDAGraph` asks, and `Graph` replaces that class.
torch.cuda.is_current_stream_capturing = lambda: False
