"""The real Hugging Face, Lightning and DeepSpeed get the same results on Roundel as on Gloo."""

import functools
import re
import sys
from pathlib import Path

import pytest
import torch

from cluster import Cluster, unavailable_reason
from jobs import ROOT, environment, run

SCRIPT = Path(__file__).with_name("train.py")
TRAINERS = ["transformers", "accelerate", "lightning", "deepspeed"]
ROUNDELRUN = ["roundelrun", "-np", 2]
FLAG = ["--torch-backend", "roundel"]


def train(launcher, trainer, folder, *backend):
    """Returns the back ends of all groups, and each rank's results."""
    variables = environment(GLOO_SOCKET_IFNAME="lo", DS_ACCELERATOR="cpu")
    run(*launcher, sys.executable, SCRIPT, trainer, folder, *backend, env=variables)
    ranks = [torch.load(folder / f"rank{rank}.pt") for rank in range(2)]
    return {name for rank in ranks for name in rank["backends"]}, [r["results"] for r in ranks]


@pytest.fixture(scope="module")
def assert_equals_gloo(tmp_path_factory):
    @functools.cache
    def on_gloo(trainer):
        backends, results = train(ROUNDELRUN, trainer, tmp_path_factory.mktemp(trainer), "gloo")
        assert backends == {"gloo"}
        return results

    def check(launcher, trainer, *backend):
        backends, results = train(launcher, trainer, tmp_path_factory.mktemp(trainer), *backend)
        assert backends == {"roundel"}
        torch.testing.assert_close(results, on_gloo(trainer), rtol=0, atol=1e-6)
        torch.testing.assert_close(results[0]["weights"], results[1]["weights"], rtol=0, atol=0)

    return check


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_script_that_asks_for_roundel(trainer, assert_equals_gloo):
    assert_equals_gloo(ROUNDELRUN, trainer, "roundel")


@pytest.mark.parametrize("trainer", TRAINERS)
def test_an_unedited_script(trainer, assert_equals_gloo):
    assert_equals_gloo([*ROUNDELRUN, *FLAG], trainer)


def test_an_unedited_script_under_torchrun(assert_equals_gloo):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--no-python"]
    flags = ["--local-addr=127.0.0.1", "--nproc-per-node=2"]
    assert_equals_gloo(["env", "ROUNDEL_TORCH_BACKEND=roundel", *torchrun, *flags], "accelerate")


def test_lightning_starts_the_ranks_itself(assert_equals_gloo):
    assert_equals_gloo([], "lightning", "roundel")


@pytest.mark.parametrize("transport", ["--mpi", "--gloo"])
def test_lightning_on_two_hosts(transport, assert_equals_gloo):
    if reason := unavailable_reason():
        pytest.skip(reason)
    with Cluster(2) as cluster:
        launcher = [*cluster.roundelrun(), "-np", 2, "-H", "node1,node2", transport]
        assert_equals_gloo(launcher, "lightning", "roundel")


def test_the_example_fine_tunes_a_language_model():
    done = run(*ROUNDELRUN, sys.executable, ROOT / "examples/finetune_gpt2.py", "--steps", 5)
    before, after = map(float, re.findall(r"perplexity ([\d.]+)", done.stdout))
    assert after < 0.8 * before
    assert "2 ranks on roundel" in done.stdout
    assert "100%" in done.stderr
