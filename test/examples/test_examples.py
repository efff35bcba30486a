import functools
import http.server
import importlib
import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

from elastic_jobs import ElasticJob
from jobs import ROOT, environment, raised, run, wait_until

DATA = Path("/usr/share/datasets/fashion-mnist")


def example(name, ranks, *arguments, **options):
    script = ROOT / "examples" / f"{name}.py"
    return run("roundelrun", "-np", ranks, sys.executable, script, *arguments, **options)


def scores(output):
    print(output)
    return map(float, re.findall(r"accuracy ([\d.]+), cross entropy ([\d.]+)", output)[-1])


@pytest.fixture
def mirror():
    """The data set on loopback. Gives its URL, and the paths that have been asked for."""
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requests.append(self.path)

    handler = functools.partial(Handler, directory=DATA)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}", requests
        server.shutdown()


def test_fashion_mnist_is_downloaded_once_and_learnt(mirror, tmp_path):
    url, requests = mirror
    done = example("pytorch_fashion_mnist", 2, "--data", tmp_path / "new", "--url", url)
    accuracy, cross_entropy = scores(done.stdout)
    assert accuracy >= 0.84
    assert cross_entropy <= 0.45
    assert sorted(requests) == sorted(f"/{file.name}" for file in DATA.iterdir())
    assert "[0]<stderr>:epoch 2: 100%" in done.stderr
    assert "[1]<" not in done.stdout + done.stderr


@pytest.mark.parametrize(("epochs", "steps"), [(1, 469), (2, 938)])
@pytest.mark.long
def test_a_run_that_is_killed_and_resumed_ends_with_the_same_bits(tmp_path, epochs, steps):
    whole, killed = tmp_path / "whole.pt", tmp_path / "killed.pt"
    example("pytorch_fashion_mnist", 2, "--epochs", epochs, "--checkpoint", whole)
    script = ROOT / "examples/pytorch_fashion_mnist.py"
    command = ["roundelrun", "-np", "2", sys.executable, script, f"--epochs={epochs}"]
    with subprocess.Popen([*command, "--checkpoint", killed], env=environment()) as launcher:
        wait_until(killed.exists)
        launcher.kill()
    done = example("pytorch_fashion_mnist", 2, "--epochs", epochs, "--checkpoint", killed)
    assert re.search(r"resuming after step \d00\n", done.stdout)
    expected, got = (torch.load(file, weights_only=True) for file in (whole, killed))
    assert got["step"] == expected["step"] == steps
    torch.testing.assert_close(got["model"], expected["model"], rtol=0, atol=0)


@pytest.mark.long
def test_jax_on_two_ranks_equals_one_process(tmp_path):
    def train(ranks):
        # An odd batch, so that the ranks' parts are uneven.
        options = ["--data", DATA, "--epochs", 1, "--steps", 50, "--batch-size", 127]
        done = example("jax_fashion_mnist", ranks, *options, "--save", tmp_path / "weights.npz")
        with np.load(tmp_path / "weights.npz") as weights:
            return list(scores(done.stdout)), np.concatenate([*weights.values()], axis=None)

    (results, weights), (results_alone, weights_alone) = train(2), train(1)
    assert results[0] >= 0.7
    assert results == pytest.approx(results_alone, abs=2e-4)
    # A tenth of one step: Adam magnifies the rounding of tiny gradients, differently by processor.
    np.testing.assert_allclose(weights, weights_alone, rtol=0, atol=1e-4)


def test_a_failed_download_is_explained_and_leaves_no_file(mirror, tmp_path):
    url = f"{mirror[0]}/nowhere"
    done = example("pytorch_fashion_mnist", 2, "--data", tmp_path, "--url", url, check=False)
    assert done.returncode == 1
    assert re.search("cannot download Fashion-MNIST .* 404", done.stderr.splitlines()[-1])
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("mode", [[], ["--sync-replicas"]])
@pytest.mark.long_except("mode0")
def test_the_parameter_server_learns(mode):
    done = example("parameter_server", 2, "--data", DATA, "--steps", 1000, *mode)
    _, cross_entropy = scores(done.stdout)
    assert cross_entropy <= 0.6
    steps = [int(count) for count in re.findall(r"took (\d+)", done.stdout)]
    assert sum(steps) == (0 if mode else 1000)


def train_mobilenet(tmp_path, steps):
    # Each rank has a folder of its own, as on hosts that share no files.
    arguments = (
        f"--data {DATA} --width 0.125 --steps {steps} --checkpoints {tmp_path}/$ROUNDEL_RANK"
    )
    script = f"{sys.executable} {ROOT}/examples/tensorflow_mobilenet.py {arguments}"
    return run("roundelrun", "-np", 2, "sh", "-c", script).stdout


@pytest.mark.long
def test_only_the_chief_saves_mobilenet(tmp_path):
    assert "step 2: validation accuracy" in train_mobilenet(tmp_path, 2)
    assert [folder.name for folder in tmp_path.iterdir()] == ["0"]


@pytest.mark.long
def test_mobilenet_learns_and_only_the_chief_saves_and_restores(tmp_path):
    train_mobilenet(tmp_path, 100)
    output = train_mobilenet(tmp_path, 150)
    assert "resuming after step 100" in output
    assert float(re.findall(r"step 150: validation accuracy ([\d.]+)", output)[0]) >= 0.5
    assert [folder.name for folder in tmp_path.iterdir()] == ["0"]


def test_cifar_files_are_read_by_plane_and_damage_is_named(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    load = importlib.import_module("image_files").load_cifar10
    image = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
    planes = b"".join(image[:, :, channel].tobytes() for channel in range(3))
    for label, name in enumerate(["test_batch", *(f"data_batch_{n}" for n in range(1, 6))]):
        (tmp_path / f"{name}.bin").write_bytes((bytes([label]) + planes) * 2)
    train, test = load(tmp_path)
    assert (train.labels.tolist(), test.labels.tolist()) == ([1, 1, 2, 2, 3, 3, 4, 4, 5, 5], [0, 0])
    assert (train.pixels == image).all()
    for damaged in (b"", b"\0" + planes[1:], b"\x0a" + planes):
        (tmp_path / "data_batch_3.bin").write_bytes(damaged)
        raised(SystemExit, load, tmp_path, match="data_batch_3.bin is not made of whole records")


def test_each_worker_reads_the_shared_counter_in_fours():
    lines = sorted(example("shared_counter", 4).stdout.splitlines())
    assert lines == [f"[{rank}]<stdout>:read [0, 4, 8, 12, 16]" for rank in range(4)]


@pytest.mark.long
@pytest.mark.parametrize("wrapper", [[], ["--fsdp"]])
def test_the_respawn_example_prints_the_same_loss_after_a_kill(wrapper, tmp_path):
    def losses(job):
        assert job.wait_for_end() == 0
        return re.findall(r"training loss (.*)", job.output)

    program = [ROOT / "examples/respawn_fashion_mnist.py", "--data", DATA, "--epochs=1", *wrapper]
    with ElasticJob("-np 2 --respawn 0", program=program) as job:
        (expected,) = losses(job)
    with ElasticJob("-np 2 --respawn 1", program=[*program, "--folder", tmp_path]) as job:
        job.wait_for((tmp_path / "commit-10").exists)
        os.kill(int(re.findall(r"process (\d+) is rank 0", job.output)[0]), signal.SIGKILL)
        assert losses(job) == [expected]
        assert "was killed" in job.output
