"""An elastic job whose arrays are in the memory of the mock for CUDA."""

import os
import signal
import sys

import cloudpickle
import pytest
import test_cuda_mocks as mocks

import roundel
import roundel.numpy as hvd
from jobs import HANG_TIMEOUT
from roundel._collectives import Collectives
from roundel._numpy_adapter import NumpyAdapter
from roundel.common import elastic

cloudpickle.register_pickle_by_value(sys.modules[__name__])
pytestmark = pytest.mark.skipif(not hvd.cuda_built(), reason="this build has no NCCL")


class AdapterOfSlot(mocks.MockAdapter):
    """It keeps its GPU when its rank changes."""

    def view(self, tensor, to_be_overwritten):
        return *NumpyAdapter.view(self, tensor, to_be_overwritten), int(os.environ["ROUNDEL_SLOT"])


def test_the_survivors_of_a_death_in_the_middle_of_a_kernel_get_new_communicators(monkeypatch):
    @elastic.run
    def train(state, gpu):
        while len(state.sums) < 3:
            is_doomed = len(state.sums) == 1 and os.environ["ROUNDEL_WORKER"] == "0"
            tensor = gpu.upload([1.0])
            if is_doomed:
                gpu.hold_stream()
            Collectives(gpu).allreduce_(tensor, name="w", op=hvd.Sum)
            if is_doomed:
                signal.raise_signal(signal.SIGKILL)
            state.sums += gpu.download(tensor)
            state.commit()
        return state.sums

    def main():
        hvd.init()
        return train(elastic.ObjectState(sums=[]), AdapterOfSlot())

    monkeypatch.setenv("LD_LIBRARY_PATH", str(mocks.MOCKS))
    assert roundel.run(main, num_proc=3, min_num_proc=2, timeout=HANG_TIMEOUT) == [[3, 2, 2]] * 2


@pytest.mark.parametrize("fault", ["kill", pytest.param("stuck GPU", marks=pytest.mark.long)])
def test_a_replacement_takes_over_the_rank_and_its_gpu(monkeypatch, fault):
    @elastic.run
    def train(state, gpu):
        while len(state.sums) < 3:
            is_doomed = len(state.sums) == 1 and os.environ["ROUNDEL_WORKER"] == "0"
            tensor = gpu.upload([1.0 + hvd.rank()])
            if is_doomed:
                gpu.hold_stream()
            Collectives(gpu).allreduce_(tensor, name="w", op=hvd.Sum)
            if is_doomed and fault == "kill":
                signal.raise_signal(signal.SIGKILL)
            state.sums += [each + hvd.rank() for each in gpu.download(tensor)]
            state.commit()
        return os.environ["ROUNDEL_WORKER"], state.sums

    def main():
        hvd.init()
        return train(elastic.ObjectState(sums=[]), AdapterOfSlot())

    monkeypatch.setenv("LD_LIBRARY_PATH", str(mocks.MOCKS))
    if fault != "kill":
        monkeypatch.setenv("ROUNDEL_NCCL_TIMEOUT", "2")
    results = roundel.run(main, num_proc=2, respawn=1, timeout=HANG_TIMEOUT)
    assert results == [("2", [3, 3, 3]), ("1", [4, 4, 4])]
