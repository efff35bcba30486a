"""Operations between two ranks, in which the others take no part."""

import os

import numpy as np
import pytest

import roundel.numpy as hvd
from jobs import raised

HOST = os.uname().nodename


def test_calls_pair_by_name_or_in_order(shared_job, transport):
    def use():
        if hvd.rank() == 2:
            named = [hvd.send_async(np.full(2, ord(name)), 1, name) for name in "ab"]
            unnamed = [hvd.send_async(np.arange(6).reshape(2, 3).T + i, 1) for i in range(3)]
            return [hvd.synchronize(handle) for handle in named + unnamed]
        if hvd.rank() == 1:
            named = [hvd.recv(np.zeros(2, int), 2, name).tolist() for name in "ba"]
            return named + [hvd.recv(np.zeros((3, 2), int), 2)[0].tolist() for _ in range(3)]
        return "no part"

    received = [[98, 98], [97, 97], [0, 3], [1, 4], [2, 5]]
    assert shared_job(use, size=3, transport=transport) == ["no part", received, [None] * 5]


def test_a_name_can_be_in_flight_in_every_direction(shared_job):
    def use():
        others = [rank for rank in range(3) if rank != hvd.rank()]
        read_only = np.broadcast_to(hvd.rank(), 4)
        sends = [hvd.send_async(read_only, rank, "x") for rank in others]
        receives = [hvd.recv_async(np.zeros(4, int), rank, "x") for rank in others]
        assert hvd.allreduce(1, op=hvd.Sum) == 3
        assert [hvd.synchronize(handle) for handle in sends] == [None, None]
        return [hvd.synchronize(handle).sum() for handle in receives]

    assert shared_job(use, size=3) == [[4, 8], [0, 8], [0, 4]]


def test_a_mismatch_names_both_ends(shared_job):
    def use():
        call = [hvd.send, hvd.recv][hvd.rank()]
        error = raised(hvd.MismatchError, call, np.ones(2 + hvd.rank()), 1 - hvd.rank(), "x")
        call(np.ones(2), 1 - hvd.rank(), "x")
        return str(error), error.name

    account = f"shapes differ: rank 0 ({HOST}) gave [2], rank 1 ({HOST}) gave [3]"
    assert shared_job(use) == [(f'send/recv "x" from rank 0 to rank 1: {account}', "x")] * 2


def test_a_cycle_of_blocked_sends_is_a_deadlock(shared_job):
    def use():
        error = raised(hvd.DeadlockError, hvd.send, np.ones(1), (hvd.rank() + 1) % 3, "ring")
        handle = hvd.send_async(np.full(1, hvd.rank()), (hvd.rank() + 1) % 3, "ring")
        received = hvd.recv(np.zeros(1, int), (hvd.rank() - 1) % 3, "ring")
        hvd.synchronize(handle)
        return str(error), error.ranks, received[0]

    results = shared_job(use, size=3, ROUNDEL_DEADLOCK_TIMEOUT=0.5)
    for rank, (message, ranks, received) in enumerate(results):
        assert f'rank 2 ({HOST}) waits in send/recv "ring" from rank 2 to rank 0 for' in message
        assert "use send_async" in message
        assert (ranks, received) == ([0, 1, 2], (rank - 1) % 3)


def test_a_timeout_names_the_missing_end(shared_job):
    def use():
        if hvd.rank() == 1:
            hvd.barrier()
        call = [hvd.recv, hvd.send][hvd.rank()]
        error = raised(hvd.CollectiveTimeoutError, call, np.ones(1), 1 - hvd.rank(), timeout=0.05)
        if hvd.rank() == 0:
            hvd.barrier()
        return error.ranks

    assert shared_job(use) == [[1], [1]]


@pytest.mark.parametrize("call", ["send", "recv"])
def test_the_other_end_must_be_another_member(shared_job, call):
    def use():
        function, tensor = getattr(hvd, call), np.ones(1)
        raised(ValueError, function, tensor, hvd.rank(), match="cannot be at both of its ends")
        raised(ValueError, function, tensor, 3, match=r"rank 3 is not in process set 0")
        raised(ValueError, function, tensor, -1, match=r"rank -1 is not in process set 0")
        raised(TypeError, function, tensor, "1", match="dst" if call == "send" else "src")
        pair = hvd.add_process_set([0, 1])
        other = 0 if hvd.rank() == 2 else 2
        raised(ValueError, function, tensor, other, process_set=pair, match="rank 2 is not in")
        return hvd.remove_process_set(pair)

    assert shared_job(use, size=3) == [True] * 3
