"""A stock DDP script, with Roundel as its back end, under each way to start it."""

import sys

import pytest
import torch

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
    ours, gloos = results(folder, "roundel"), results(reference, "gloo")
    torch.testing.assert_close(ours, gloos, rtol=0, atol=1e-6)


def test_torchrun(under_torchrun):
    assert_equals_gloo(under_torchrun, under_torchrun)


def test_roundelrun(under_torchrun, tmp_path):
    run("roundelrun", "-np", 2, sys.executable, SCRIPT, tmp_path, "launched", "roundel")
    assert_equals_gloo(tmp_path, under_torchrun)


def test_spawn(under_torchrun, tmp_path):
    run(sys.executable, SCRIPT, tmp_path, "spawn", "roundel")
    assert_equals_gloo(tmp_path, under_torchrun)


def test_roundelrun_keeps_the_users_variables_but_not_an_outer_jobs():
    show = ["sh", "-c", "echo $RANK/$WORLD_SIZE/$LOCAL_RANK"]
    kept = run("roundelrun", "-np", 1, *show, env=environment(RANK=16))
    assert kept.stdout.rstrip().endswith("16/1/0")
    nested = run("roundelrun", "-np", 1, "roundelrun", "-np", 2, *show)
    assert sorted(line[-5:] for line in nested.stdout.splitlines()) == ["0/2/0", "1/2/1"]
