import os
import subprocess
import sys

import cloudpickle
import numpy as np
import pytest

import roundel
import roundel.numpy as hvd
from jobs import environment, state_of, wait_until

cloudpickle.register_pickle_by_value(sys.modules[__name__])


def weighted_sum(value, *, weight):
    hvd.init()
    return hvd.rank(), hvd.cross_size(), hvd.allreduce(value * hvd.rank(), op=hvd.Sum) * weight


def test_results_come_back_by_rank():
    results = roundel.run(weighted_sum, (2,), {"weight": 10}, 3, hosts="127.0.0.2:1,127.0.0.3:2")
    assert results == [(0, 2, 60), (1, 2, 60), (2, 1, 60)]


def test_functions_imported_by_name_can_be_pickled():
    from roundel.numpy import allgather, allreduce_async_, recv, send, synchronize

    def use():
        hvd.init()
        total = synchronize(allreduce_async_(allgather(np.ones(1)), op=hvd.Sum))
        return send(total, 1) if hvd.rank() == 0 else recv(np.zeros(2), 0).tolist()

    assert roundel.run(use, num_proc=2) == [None, [2, 2]]


def test_a_failure_brings_the_traceback_of_the_rank_that_caused_it():
    def fail_on_rank_one():
        hvd.init()
        if hvd.rank() == 1:
            raise KeyError("boom")
        hvd.barrier()

    with pytest.raises(RuntimeError, match=r"(?s)^rank 1 .*in fail_on_rank_one.*KeyError: 'boom'$"):
        roundel.run(fail_on_rank_one, num_proc=3)


def test_the_job_ends_with_its_caller(tmp_path):
    program = """if True:
        import os, roundel, time
        roundel.run(lambda: print(os.getpid()) or time.sleep(1000))
    """
    with subprocess.Popen(
        [sys.executable, "-c", program], stdout=subprocess.PIPE, env=environment(TMPDIR=tmp_path)
    ) as caller:
        pid = int(caller.stdout.readline().partition(b":")[2])
        caller.kill()
        wait_until(lambda: not state_of(pid))


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda: os._exit(0), "rank 0 exited without returning a result"),
        (lambda: sys.exit(0), "rank 0 exited without returning a result"),
        (lambda: os.kill(os.getpid(), 9), "was killed by SIGKILL"),
        (lambda: (each for each in ()), "cannot pickle 'generator'"),
    ],
)
def test_a_rank_without_a_result_is_an_error(function, words):
    with pytest.raises(RuntimeError, match=words):
        roundel.run(function)


@pytest.mark.parametrize(
    "options",
    [{"hosts": "a:1", "hostfile": "b"}, {"use_gloo": True, "use_mpi": True}, {"num_proc": 0}],
)
def test_bad_options_are_value_errors(options):
    with pytest.raises(ValueError, match=r"excludes|-np"):
        roundel.run(print, **options)
