"""A stock DDP script, with Roundel as its back end, under each launcher."""

import re
import sys

import pytest
import torch

from distributed_calls import needs_torch
from jobs import ROOT, environment, run

SCRIPT = ROOT / "test/support/ddp.py"
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


def results(folder, backend):
    return [torch.load(folder / f"{backend}-{rank}.pt") for rank in range(2)]


@pytest.fixture(scope="module")
def under_torchrun(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ddp")
    command = [sys.executable, *TORCHRUN, "--nproc-per-node=2", SCRIPT, folder, "launched"]
    run(*command, "gloo", "roundel", env=environment(GLOO_SOCKET_IFNAME="lo"))
    return folder


def assert_equals_gloo(folder, reference):
    ours, expected = results(folder, "roundel"), results(reference, "gloo")
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-6)


def test_torchrun(under_torchrun):
    assert_equals_gloo(under_torchrun, under_torchrun)


def test_roundelrun(under_torchrun, tmp_path):
    run("roundelrun", "-np", 2, sys.executable, SCRIPT, tmp_path, "launched", "roundel")
    assert_equals_gloo(tmp_path, under_torchrun)


@pytest.mark.long
def test_spawn(under_torchrun, tmp_path):
    run(sys.executable, SCRIPT, tmp_path, "spawn", "roundel")
    assert_equals_gloo(tmp_path, under_torchrun)


def run_lines(size, *lines, **variables):
    start = "import sys, time, torch, torch.distributed as dist, roundel.torch"
    program = "\n".join(
        [
            start,
            "dist.init_process_group('roundel')",
            "rank, one = dist.get_rank(), torch.ones(1)",
            *lines,
        ]
    )
    return run(
        "roundelrun",
        "-np",
        size,
        sys.executable,
        "-c",
        program,
        check=False,
        env=environment(**variables),
    )


@pytest.mark.parametrize("exiting_rank", [0, 1])
def test_a_rank_that_exits_is_blamed(exiting_rank):
    done = run_lines(2, f"if rank == {exiting_rank}: sys.exit(3)", "dist.all_reduce(one)")
    assert re.search(rf"roundelrun: rank {exiting_rank} .* exited with status 3", done.stderr), (
        done.stderr
    )
    assert "deadlock" not in done.stderr


@pytest.mark.long
def test_ranks_continue_after_others_have_finished():
    done = run_lines(
        4,
        "pair = dist.new_group([1, 2])",
        "if rank == 0: dist.destroy_process_group()",
        "if rank in (1, 2): time.sleep(0.5); dist.all_reduce(one, group=pair); print(one.item())",
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("2.0") == 2


@needs_torch("2.16")
def test_the_flight_recorder_runs_when_it_is_asked_for():
    dump = "print(torch._C._distributed_c10d._dump_fr_trace_json(backend='roundel').decode())"
    done = run_lines(1, "dist.all_reduce(one)", dump, TORCH_FR_BUFFER_SIZE=10)
    assert "roundel:all_reduce" in done.stdout, done.stdout + done.stderr


def test_roundelrun_keeps_the_users_variables_but_not_an_outer_jobs():
    show = ["sh", "-c", "echo $RANK/$WORLD_SIZE/$LOCAL_RANK"]
    kept = run("roundelrun", "-np", 1, *show, env=environment(RANK=16))
    assert kept.stdout.rstrip().endswith("16/1/0")
    nested = run("roundelrun", "-np", 1, "roundelrun", "-np", 2, *show)
    assert sorted(line[-5:] for line in nested.stdout.splitlines()) == ["0/2/0", "1/2/1"]
