import json
import re
import sys

import pytest

from jobs import ROOT, environment, run


@pytest.mark.parametrize("kind", ["tensorflow", "jax", "xla"])
@pytest.mark.long_except("tensorflow")
def test_a_new_worker_gets_weights_optimizer_and_epoch_and_outlives_the_first(tmp_path, kind):
    backend, options = ("tensorflow", ["--xla"]) if kind == "xla" else (kind, [])
    hosts = tmp_path / "hosts"
    hosts.write_text("127.0.0.2\n")
    flags = ["-np", 1, "--max-np", 2, "--host-discovery-script", f"cat {hosts}"]
    program = [sys.executable, ROOT / "test/support/elastic_fit.py", hosts, *options]
    done = run("roundelrun", *flags, *program, env=environment(KERAS_BACKEND=backend))
    states = [json.loads(line) for line in re.findall(r"<stdout>:(\[.*)", done.stdout)]
    # Each entry is the size, finished epochs, batches of the current epoch, and optimizer steps.
    assert states == [[1, 0, 0, 0], [2, 1, 2, 6], [2, 1, 2, 6], [1, 2, 3, 11], [1, 3, 0, 12]]
