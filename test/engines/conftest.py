"""Ray, Spark and their drivers run only on hosts in namespaces, which reach nothing else."""

import subprocess
import sys
import tempfile
from pathlib import Path

import cloudpickle
import pytest

from cluster import Cluster, unavailable_reason
from jobs import HANG_TIMEOUT

DRIVER = """if True:
    import pickle, sys, cloudpickle
    with open(sys.argv[1], "r+b") as file:
        result = pickle.load(file)()
        file.seek(0)
        cloudpickle.dump(result, file)
"""


@pytest.fixture(scope="session")
def new_cluster():
    if reason := unavailable_reason():
        pytest.fail(reason)
    return Cluster


@pytest.fixture(scope="session")
def drive():
    """Calls a function in a new process on node1. Returns its result and the process's output."""

    def call(cluster, function, env):
        for module in (function.__module__, "on_workers"):
            cloudpickle.register_pickle_by_value(sys.modules[module])
        with tempfile.TemporaryDirectory() as folder:
            file, log = Path(folder, "call"), Path(folder, "log")
            file.write_bytes(cloudpickle.dumps(function))
            with log.open("w") as output:
                command = [*cluster.on("node1"), sys.executable, "-c", DRIVER, file]
                try:
                    subprocess.run(
                        command, env=env, stdout=output, stderr=output, timeout=HANG_TIMEOUT
                    ).check_returncode()
                finally:
                    print(log.read_text())
            return cloudpickle.loads(file.read_bytes()), log.read_text()

    return call
