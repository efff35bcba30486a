import ctypes
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import roundel.numpy as hvd
from jobs import Job, limit_memory, raised


def test_values_come_back_as_they_were_set(shared_job):
    def use():
        values = [-(2**63), b"", b"\0\xff", "naïve\0", ""]
        matrix = (np.arange(6_000_000) % 7).astype(np.float16).reshape(2000, -1).T
        for index, value in enumerate([*values, matrix]):
            if index % 2 == hvd.rank():
                hvd.store.set(f"value {index}", value)
        got = [hvd.store.get(f"value {index}") for index in range(len(values) + 1)]
        assert [(type(v), v) for v in got[:-1]] == [(type(v), v) for v in values]
        assert got[-1].dtype == matrix.dtype
        assert np.array_equal(got[-1], matrix)

    shared_job(use)


def test_additions_are_atomic(shared_job):
    def use():
        counts = [hvd.store.add("counter", 1) for _ in range(200)]
        for _ in range(20):
            hvd.store.add("weights", np.full((2, 1000), hvd.rank() + 1.0))
        hvd.barrier()
        assert (hvd.store.get("weights") == 20 * (1 + 2 + 3)).all()
        return counts

    assert sorted(np.concatenate(shared_job(use, size=3))) == list(range(1, 601))


def test_exactly_one_compare_set_wins(shared_job):
    def use():
        won = hvd.store.compare_set("leader", None, hvd.rank())
        assert (hvd.store.get("leader") == hvd.rank()) == won
        assert not hvd.store.compare_set("leader", "0", 9)
        assert not hvd.store.compare_set("vacant", 0, 9)
        hvd.barrier()
        if won:
            assert hvd.store.compare_set("leader", hvd.rank(), "retired")
            assert [hvd.store.delete("leader"), hvd.store.delete("leader")] == [True, False]
        return won

    assert sorted(shared_job(use, size=3)) == [False, False, True]


def test_a_refused_call_changes_nothing(shared_job):
    def use():
        store, key = hvd.store, f"kept {hvd.rank()}"
        store.set(key, 2**63 - 1)
        for call, kind, words in [
            (lambda: store.add(key, 1), ValueError, "does not fit in 64 bits"),
            (lambda: store.add(key, np.ones(2)), ValueError, "float64 with shape [2] to an int"),
            (lambda: store.add(key, "1"), ValueError, f'store.add "{key}": cannot add a str'),
            (lambda: store.set(key, 2**63), ValueError, "does not fit in 64 bits"),
            (lambda: store.set(key, 0.5), TypeError, "not float"),
            (lambda: store.set(key, np.broadcast_to(0.0, 2**27)), ValueError, "the limit is"),
            (lambda: store.set(None, 1), TypeError, "key must be a str"),
            (lambda: store.set("k" * 5000, 1), ValueError, "longer than 4096 bytes"),
            (lambda: store.get("no", 0.01), hvd.CollectiveTimeoutError, "no rank set this key"),
        ]:
            with pytest.raises(kind, match=re.escape(words)):
                call()
        return store.get(key, timeout=0)

    assert shared_job(use) == [2**63 - 1] * 2


def test_the_store_answers_while_rank_0_holds_the_gil_and_the_job_is_aborted(tmp_path):
    def hold_the_gil(path):
        hvd.abort("no matter")
        hvd.store.set("holding", 1)
        # Opening a FIFO waits for the other end, and PyDLL does not release the GIL.
        ctypes.PyDLL(None).open(bytes(path), 0)

    def use(path):
        hvd.store.get("holding")
        total = [hvd.store.add("n", 1) for _ in range(100)][-1]
        path.open("w").close()
        return total

    os.mkfifo(tmp_path / "fifo")
    with Job(2) as job:
        job.start(hold_the_gil, tmp_path / "fifo", ranks=[0])
        assert job.run(use, tmp_path / "fifo", ranks=[1]) == [100]
        job.results([0])


@pytest.mark.parametrize("leaver", [0, 1])
def test_a_get_ends_when_nobody_is_left_to_set_the_key(leaver):
    def use():
        if hvd.rank() == leaver:
            return hvd.shutdown()
        return raised(hvd.PeerError, hvd.store.get, "never")

    with Job(2) as job:
        error = job.run(use)[1 - leaver]
        assert (error.name, error.ranks) == ("never", [leaver])


def test_a_get_finds_a_value_that_takes_longer_to_send_than_its_timeout(shared_job):
    def use():
        hvd.store.set("large", bytes(50_000_000))
        hvd.store.set("counter of NumPy's", np.int32(3))
        return len(hvd.store.get("large", timeout=0)), type(hvd.store.get("counter of NumPy's"))

    assert shared_job(use) == [(50_000_000, int)] * 2


def test_a_get_times_out_while_another_thread_moves_long_values(shared_job):
    def use():
        key = f"moved by {hvd.rank()}"
        with ThreadPoolExecutor(1) as executor:
            hvd.store.set(key, b"x" * 1_000_000)
            error = executor.submit(raised, hvd.CollectiveTimeoutError, hvd.store.get, "no", 0.1)
            while not error.done():
                hvd.store.get(key)
        return str(error.result())

    assert all("no rank set this key" in message for message in shared_job(use))


def test_a_value_without_memory_fails_only_its_own_call():
    large = 80 << 20

    def set_too_much():
        error = raised(hvd.PeerError, hvd.store.set, "k", bytes(large), match="out of memory")
        return error.ranks, len(hvd.store.get("k"))

    def get_too_much():
        limit_memory(20 << 20)
        raised(hvd.HorovodInternalError, hvd.store.get, "k", match="this rank has no memory")
        return hvd.store.add("n", 1)

    with Job(2) as job:
        job.run(lambda: hvd.store.set("k", bytes(large)) or limit_memory(20 << 20), ranks=[0])
        assert job.run(set_too_much, ranks=[1]) == [([0], large)]
        assert job.run(get_too_much, ranks=[1]) == [1]
        assert job.run(lambda: hvd.allreduce(1, op=hvd.Sum)) == [2, 2]


def peak_memory():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def test_waiters_share_one_copy_of_a_value_and_get_it_though_rank_0_leaves():
    size, threads = 16 << 20, 4

    def wait():
        with ThreadPoolExecutor(threads) as executor:
            gets = [executor.submit(lambda: len(hvd.store.get("large"))) for _ in range(threads)]
            time.sleep(0.2)  # No call tells whether the gets have begun to wait.
            hvd.store.set(f"waiting {hvd.rank()}", 1)
            return [each.result() for each in gets]

    def write_and_leave():
        for rank in (1, 2):
            hvd.store.get(f"waiting {rank}")
        value = b"x" * size
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before = peak_memory()
        hvd.store.set("large", value)
        hvd.shutdown()
        return peak_memory() - before

    with Job(3) as job:
        job.start(wait, ranks=[1, 2])
        assert job.run(write_and_leave, ranks=[0])[0] < 2 * size
        assert job.results([1, 2]) == [[size] * threads] * 2
