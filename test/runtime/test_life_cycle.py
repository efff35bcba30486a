"""Init and shutdown, forks, signals and exits."""

import concurrent.futures
import contextlib
import os
import resource
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import roundel.numpy as hvd
from jobs import Job, deliver, environment, kept, raised, run, wait_until


def resources():
    segments = Path("/proc/self/maps").read_text().count("memfd:roundel")
    return [*(len(list(Path("/proc/self", kind).iterdir())) for kind in ("task", "fd")), segments]


@pytest.mark.long_except("tcp")
def test_a_hundred_inits_leak_nothing(transport):
    def use():
        hvd.shutdown()
        wait_until(lambda: "memfd:roundel" not in Path("/proc/self/maps").read_text())
        time.sleep(0.1)  # A thread that has been joined is listed for a moment longer.
        before = resources()
        for turn in range(100):
            hvd.init()
            assert hvd.allreduce(turn, op=hvd.Sum) == 2 * turn
            hvd.shutdown()
        wait_until(lambda: resources() == before, 10)

    with Job(2, transport) as job:
        job.run(lambda: hvd.allreduce(1))  # MPI opens its connections on first use.
        job.run(use)
        assert job.finish() == 0


def test_handles_and_sets_from_before_a_shutdown_raise(transport):
    def use():
        members = hvd.add_process_set([hvd.size() - 1])
        handle = hvd.allreduce_async(1.0, name=f"only on {hvd.rank()}")
        hvd.barrier()
        hvd.shutdown()
        raised(hvd.HorovodInternalError, hvd.synchronize, handle, match="not initialized")
        hvd.init()
        hvd.add_process_set([hvd.size() - 1])
        fresh = hvd.allreduce_async(2.0)
        raised(ValueError, hvd.synchronize, handle, match="before a shutdown")
        raised(ValueError, hvd.barrier, members, match="not registered")
        return hvd.synchronize(fresh)

    with Job(2, transport) as job:
        assert job.run(use) == [2, 2]


def test_a_forked_child_raises_and_its_parent_goes_on(transport):
    def use():
        pending = hvd.allreduce_async(1.0, name="pending")
        if (child := os.fork()) == 0:
            for call in (
                hvd.barrier,
                hvd.init,
                lambda: hvd.synchronize(pending),
                lambda: hvd.store.get("k"),
            ):
                raised(hvd.HorovodInternalError, call, match="is a fork")
            sys.exit(40 + hvd.rank())  # Through the exit handlers.
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        return status, hvd.synchronize(pending), hvd.allreduce(1, op=hvd.Sum)

    with Job(2, transport) as job:
        assert job.run(use) == [(40, 1, 2), (41, 1, 2)]
        assert job.finish() == 0


def test_several_threads_may_call_collectives(shared_job, transport):
    def work(index):
        return [hvd.allgather_object((index, step), name=str(index)) for step in range(30)]

    def use():
        with concurrent.futures.ThreadPoolExecutor(6) as pool:
            return list(pool.map(work, range(6)))

    expected = [[[(index, step)] * 2 for step in range(30)] for index in range(6)]
    assert shared_job(use, transport=transport) == [expected] * 2


@pytest.mark.long_except("shm|mpi")
def test_exit_with_work_in_flight_is_clean(transport):
    def leave_work_behind():
        for index in range(20):
            hvd.allreduce_async_(np.ones(10**6), name=str(index))
        hvd.allreduce_async(1.0, name=f"only on {hvd.rank()}")

        def wait_in_vain():
            with contextlib.suppress(hvd.HorovodInternalError):
                hvd.allreduce(1.0, name=f"a thread of {hvd.rank()}")

        threading.Thread(target=wait_in_vain, daemon=True).start()

    with Job(3, transport) as job:
        job.run(leave_work_behind)
        assert (job.finish(), job.output) == (0, "")


def interrupt(call):
    threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
    raised(KeyboardInterrupt, call)


def test_ctrl_c_interrupts_every_blocking_call(transport):
    def alone():
        kept["tensor"] = tensor = np.ones(3)
        interrupt(lambda: hvd.allreduce_(tensor, name="x", op=hvd.Sum))
        interrupt(lambda: hvd.synchronize(hvd.allreduce_async_(tensor, name="y", op=hvd.Sum)))
        interrupt(lambda: hvd.broadcast_object(None, root_rank=1))
        interrupt(lambda: hvd.store.get("never"))
        interrupt(lambda: hvd.add_process_set([0]))

    def late():
        with pytest.raises(hvd.CollectiveTimeoutError, match="it was interrupted"):
            hvd.allreduce(np.ones(3), name="x", op=hvd.Sum)

    with Job(2, transport, init=False) as job:
        for rank in (0, 1):
            job.run(lambda: interrupt(hvd.init), ranks=[rank])
        job.run(lambda: hvd.init())
        job.run(alone, ranks=[0])
        job.run(late, ranks=[1])
        assert job.run(lambda: hvd.allreduce(1, op=hvd.Sum)) == [2, 2]
        assert job.run(lambda: kept["tensor"].tolist(), ranks=[0]) == [[1, 1, 1]]


def test_ctrl_c_interrupts_a_transfer_with_a_stopped_rank(transport):
    def submit():
        deliver(hvd.allreduce_async(np.ones(10**6), name="x"))

    with Job(2, transport, ROUNDEL_PEER_TIMEOUT=0) as job:
        job.run(submit, ranks=[1])
        job.signal(1, signal.SIGSTOP)
        job.run(lambda: interrupt(lambda: hvd.allreduce(np.ones(10**6), name="x")), ranks=[0])
        job.run(lambda: interrupt(hvd.shutdown), ranks=[0])


def test_a_signal_handler_may_communicate_while_its_thread_waits():
    def use():
        if hvd.rank() == 0:
            signal.signal(signal.SIGALRM, lambda *_: hvd.allreduce(1.0, name="in the handler"))
            signal.setitimer(signal.ITIMER_REAL, 0.1)
        else:
            hvd.allreduce(1.0, name="in the handler")
        return hvd.allreduce(1, name="outer", op=hvd.Sum)

    with Job(2) as job:
        assert job.run(use) == [2, 2]


def test_a_job_opens_no_port_and_shows_its_token_to_nobody():
    def sockets():
        links = [str(fd.readlink()) for fd in Path("/proc/self/fd").iterdir() if fd.is_symlink()]
        return {link[8:-1] for link in links if link.startswith("socket:")}

    with Job(2, ROUNDEL_LOG_LEVEL="trace") as job:
        ours = set().union(*job.run(sockets))
        unix = [line.split() for line in Path("/proc/net/unix").read_text().splitlines()]
        assert ours == {
            fields[6] for fields in unix if fields[6] in ours and fields[3] == "00000000"
        }

        token, again = job.run(lambda: os.environ["ROUNDEL_JOB_TOKEN"])
        assert token == again
        assert len(token) == 32
        pids = [job.launcher.pid, *job.pids.values()]
        public = [Path(f"/proc/{pid}/cmdline").read_text() for pid in pids]
        assert token not in "".join([*public, Path("/proc/net/unix").read_text(), job.output])
    assert token not in run("roundelrun", "-np", 1, "printenv", "ROUNDEL_JOB_TOKEN").stdout


def test_open_handles_have_a_limit():
    program = """if True:
        import pytest, roundel.numpy as hvd
        hvd.init()
        handles = [hvd.grouped_allreduce_async_([]) for _ in range(1_000_000)]
        pytest.raises(ValueError, hvd.barrier).match("1000000 operations are open")
        hvd.synchronize(handles[0])
        hvd.barrier()
    """
    run(sys.executable, "-c", program)


def test_init_raises_the_limit_on_open_files_or_says_that_it_is_too_low():
    def start(soft, hard):
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
        hvd.init()
        hvd.shutdown()
        return resource.getrlimit(resource.RLIMIT_NOFILE)

    with Job(1, init=False) as job:
        assert job.run(start, 20, 500) == [(500, 500)]
        job.run(lambda: raised(hvd.HorovodInternalError, start, 50, 50, match="ulimit -Hn"))


def test_the_pmix_of_srun_does_not_start_mpi_unless_that_is_asked_for():
    program = "import roundel.numpy as hvd; hvd.init(); print(hvd.size(), hvd.mpi_enabled())"
    step = {"SLURM_JOB_ID": os.getpid(), "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_NODES": 1}
    step |= {"SLURM_STEP_NUM_TASKS": 2, "PMIX_NAMESPACE": "slurm", "PMIX_SERVER_URI2": "gone"}

    def start(rank):
        env = environment(**step, SLURM_PROCID=rank, PMIX_RANK=rank)
        return run(sys.executable, "-c", program, env=env).stdout

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert list(pool.map(start, range(2))) == ["2 False\n"] * 2
