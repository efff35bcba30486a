"""The launcher blames the rank at fault, although the other ranks exit before it."""

import json
import os
import sys

import pytest

from jobs import ROOT, environment, run

HOST = os.uname().nodename


def blame(folder, culprit, program):
    """Returns the rank and the cause in the summary of a job of three."""
    prologue = f"""if True:
        import atexit, os, time
        is_culprit = os.environ["ROUNDEL_RANK"] == "{culprit}"
        atexit.register(time.sleep, 0.2 if is_culprit else 0)
        import numpy as np, roundel.numpy as hvd
        from jobs import limit_memory
    """
    command = ["-np", 3, "--output-filename", folder, sys.executable, "-c", prologue + program]
    done = run(
        "roundelrun", *command, check=False, env=environment(PYTHONPATH=ROOT / "test/support")
    )
    assert done.returncode == 1
    summary = json.loads((folder / "summary.json").read_text())
    return summary["failed_rank"], summary["first_cause"]


@pytest.mark.parametrize(
    ("culprit", "fault", "words"),
    [
        (1, "limit_memory(1 << 20)", "Cannot allocate memory"),
        (2, "os.environ['ROUNDEL_DETERMINISTIC'] = '1'", "ROUNDEL_DETERMINISTIC differ"),
        pytest.param(0, "limit_memory(1 << 20)", "Cannot allocate", marks=pytest.mark.long),
        pytest.param(
            0, "os.environ['ROUNDEL_TIMELINE'] = '/no/t'", "/no/t", marks=pytest.mark.long
        ),
        pytest.param(1, "os.environ['ROUNDEL_PEER_TIMEOUT'] = 'x'", '"x"', marks=pytest.mark.long),
    ],
)
def test_a_rank_that_fails_in_init(culprit, fault, words, tmp_path):
    program = f"""
        if is_culprit:
            {fault}
        hvd.init()
        hvd.barrier()
    """
    rank, cause = blame(tmp_path, culprit, program)
    assert rank == culprit
    assert words in cause


@pytest.mark.long
def test_a_failed_init_is_forgotten_after_a_retry(tmp_path):
    program = """
        os.environ["ROUNDEL_DETERMINISTIC"] = str(int(os.environ["ROUNDEL_RANK"] == "2"))
        try:
            hvd.init()
        except ValueError:
            del os.environ["ROUNDEL_DETERMINISTIC"]
            hvd.init()
        if is_culprit:
            raise KeyError("boom")
    """
    rank, cause = blame(tmp_path, 1, program)
    assert rank == 1
    assert cause.endswith("KeyError: 'boom'")


def test_rank_0_without_memory_for_the_store(tmp_path):
    program = """
        hvd.init()
        if is_culprit:
            limit_memory(20 << 20)
        hvd.barrier()
        if hvd.rank() == 1:
            hvd.store.set("large", bytes(80 << 20))
        hvd.barrier()
    """
    rank, cause = blame(tmp_path, 0, program)
    assert rank == 0
    assert f"rank 0 ({HOST}), which holds the store, failed: out of memory" in cause
