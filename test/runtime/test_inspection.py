"""The stacks in stall warnings, timeouts and deadlocks, and `roundelrun --inspect`."""

import concurrent.futures
import contextlib
import ctypes
import multiprocessing.pool
import os
import queue
import re
import signal
import sys
import threading
import time

import numpy as np
import pytest

import roundel.numpy as hvd
from jobs import Job, kept, raised, run, wait_until

HOST = os.uname().nodename
IMPATIENT = {"ROUNDEL_DEADLOCK_TIMEOUT": 0.3}


def load_batch():
    hvd.store.get("release")


def hold_the_gil():
    """Returns when the process gets SIGUSR1."""
    signals = ctypes.create_string_buffer(128)
    libc = ctypes.PyDLL(None)
    libc.sigaddset(signals, signal.SIGUSR1)
    libc.sigwait(signals, ctypes.byref(ctypes.c_int()))


def test_a_timeout_has_the_stacks_of_the_missing_ranks_merged(shared_job):
    def use():
        hvd.allreduce(np.ones(1), name="earlier")
        if hvd.rank() != 0:
            load_batch()
        error = raised(hvd.CollectiveTimeoutError, hvd.barrier, timeout=2)
        hvd.store.set("release", 1)
        hvd.barrier()
        hvd.store.delete("release")
        return str(error), os.getpid()

    (message, _), (_, first), (_, second) = shared_job(use, size=3)
    assert f"\n  ranks 1-2 ({HOST} pid {first}, {HOST} pid {second}):\n" in message
    assert 'last finished: allreduce "earlier"' in message
    assert len(re.findall(r'File ".*", line \d+ in load_batch\n', message)) == 1


def test_a_stall_warning_has_the_stack_of_a_rank_that_holds_the_gil():
    def use():
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        if hvd.rank() == 1:
            hold_the_gil()
        hvd.barrier()

    with Job(2, ROUNDEL_STALL_CHECK_TIME_SECONDS=2, OPENBLAS_NUM_THREADS=1) as job:
        job.start(use)
        wait_until(lambda: "in hold_the_gil" in job.output)
        job.signal(1, signal.SIGUSR1)
        job.results()
        assert "stalled for 2 s: rank 1" in job.output
        assert f"rank 1 ({HOST} pid {job.pids[1]}):" in job.output


@pytest.mark.parametrize("is_in_thread", [False, True])
def test_idle_threads_do_not_hide_a_deadlock(shared_job, is_in_thread):
    def use():
        import tqdm

        with concurrent.futures.ThreadPoolExecutor() as pool, tqdm.tqdm(range(1), disable=None):
            pool.submit(int).result()
            call = (raised, hvd.DeadlockError, hvd.allreduce_, np.ones(1), None, str(hvd.rank()))
            return str(pool.submit(*call).result() if is_in_thread else call[0](*call[1:]))

    for message in shared_job(use, **IMPATIENT):
        assert message.count(" in use\n") == 2
        assert 'waits for: allreduce "1"' in message


def sleep(seconds):
    time.sleep(seconds)


def compute(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass


def wait_for_timer(seconds):
    threading.Event().wait(seconds)


def wait_for_queue(seconds):
    with contextlib.suppress(queue.Empty):
        queue.SimpleQueue().get(timeout=seconds)


def wait_for_pool(seconds):
    with multiprocessing.pool.ThreadPool(1) as pool:
        pool.apply(time.sleep, [seconds])


@pytest.mark.parametrize("be_slow", [sleep, compute, wait_for_timer, wait_for_queue, wait_for_pool])
def test_a_slow_thread_is_no_deadlock(shared_job, be_slow):
    """As with a checkpoint that a second thread saves to a slow disk."""

    def use():
        def save():
            be_slow(1.2 * hvd.rank())
            kept["saved"] = hvd.allreduce(np.ones(1), name="saved")

        saver = threading.Thread(target=save, daemon=True)
        saver.start()
        if hvd.rank() == 0:
            saver.join()
        total = hvd.allreduce(np.ones(1), name="next step")
        saver.join()
        return [*kept.pop("saved"), *total]

    assert shared_job(use, **IMPATIENT) == [[1, 1]] * 2


def test_inspect_shows_every_rank_of_a_running_job():
    def use():
        hvd.allreduce(np.ones(1), name="first\x1b[2J")
        if hvd.rank() == 2:
            load_batch()
        hvd.allreduce(np.ones(1), name="second")

    with Job(3) as job:

        def inspect():
            return run("roundelrun", "--inspect", job.launcher.pid).stdout

        job.start(use)
        wait_until(lambda: f'rank 2 ({HOST}) has not called allreduce "second"' in inspect())
        texts = []
        wait_until(lambda: texts.append(inspect()) or "\n  ranks 0-1 (" in texts[-1])
        _, late, waiting = re.split(r"\n  rank.* pid .*\n", texts[-1])
        assert " in load_batch\n" in late
        assert 'last finished: allreduce "first\\x1b[2J"' in late
        assert 'waits for: allreduce "second"' in waiting

        job.signal(1, signal.SIGSTOP)
        assert f"rank 1 ({HOST}): no answer" in inspect()


@pytest.mark.parametrize(("words", "cause"), [([1], "not a roundelrun"), (["x"], "--inspect")])
def test_inspect_refuses_what_is_no_job(words, cause):
    done = run("roundelrun", "--inspect", *words, check=False)
    assert done.returncode == 2
    assert cause in done.stderr


def test_the_launchers_timeout_prints_the_stacks_and_the_report():
    program = "import roundel.numpy as h, time; h.init(); h.barrier(); time.sleep(h.rank() * 99)"
    command = [sys.executable, "-c", f"{program}; h.barrier()"]
    done = run("roundelrun", "-np", 2, "--timeout", 4, "--report", *command, check=False)
    assert done.returncode == 124
    assert done.stderr.count('File "<string>", line 1 in <module>') == 2
    assert "roundelrun: Roundel's report: " in done.stderr
    assert done.stderr.endswith("longer than its --timeout of 4 s\n")


def test_neither_the_report_nor_stacks_hide_the_cause_of_a_failure():
    program = "import roundel.numpy as h; h.init(); raise OSError('no data\\n  indented details')"
    done = run("roundelrun", "-np", 1, "--report", sys.executable, "-c", program, check=False)
    assert "Roundel's report" in done.stderr
    assert done.stderr.endswith("its last line on stderr was: OSError: no data\n")
