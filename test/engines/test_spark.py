"""roundel.spark.run on a real local Spark, and on a Spark cluster of two hosts."""

import atexit
import contextlib
import importlib
import io
import re
import socket
import subprocess
import sys
import time
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client
from pathlib import Path
from unittest.mock import Mock

import horovod.spark
import pyspark
import pytest

import on_workers
from jobs import environment, raised, wait_until
from on_workers import describe_rank, error_of, fail_on_last_rank
from roundel.spark._driver import _Server
from roundel.spark._task import Task

SPARK_CLASS = Path(pyspark.__file__).parent / "bin/spark-class"


def variables(number):
    return environment(
        SPARK_LOCAL_IP=f"10.1.0.{number}", SPARK_LOCAL_DIRS="/run", PYSPARK_PYTHON=sys.executable
    )


@contextlib.contextmanager
def session(master, settings=()):
    from pyspark.sql import SparkSession

    builder = SparkSession.builder.master(master).config("spark.ui.enabled", "false")
    with builder.config(map=dict(settings)).getOrCreate() as spark:
        yield spark


def running_ranks():
    found = []
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            found += [file] * (b"\0roundel.spark._rank\0" in file.read_bytes())
    return found


@pytest.fixture(scope="module")
def local(new_cluster, drive):
    """What happened in one session of a local Spark, which takes a while to start."""

    def driver():
        def speak():
            import os

            print("a", os.environ["WORD"], end="")
            print("warning", file=sys.stderr)

        def fail_and_linger():
            """The others fail too, and end first. The culprit never stops printing, or exits."""
            import threading

            import roundel.numpy as hvd

            def chatter():
                while True:
                    print("x\n" * 1000)

            hvd.init()
            if hvd.rank() == 1:
                threading.Thread(target=chatter).start()
                hvd.shutdown()
                raise KeyError("no such column")
            hvd.barrier()

        def die_with_translated_errors():
            try:
                fail_on_last_rank("kill")
            except RuntimeError as error:
                atexit.register(time.sleep, 1000)
                raise LookupError("like TensorFlow, which is also slow to exit") from error

        def outcome(*arguments, **keywords):
            error = error_of(run, *arguments, **keywords)
            deadline = time.monotonic() + 100
            while running_ranks() or spark.sparkContext.statusTracker().getActiveJobsIds():
                assert time.monotonic() < deadline, "the job is still running"
                time.sleep(0.1)
            return error

        run = horovod.spark.run
        seen = {"no session": error_of(run, int)}
        with session("local[3]") as spark:
            streams = {"stdout": io.StringIO(), "stderr": io.StringIO()}
            run(speak, num_proc=2, env={"WORD": "line"}, **streams)
            seen |= {name: stream.getvalue() for name, stream in streams.items()}
            for how in ("raise", "kill", "kill parent"):
                seen[how] = outcome(fail_on_last_rank, [how])
            seen["linger"] = outcome(fail_and_linger, stdout=io.StringIO())
            seen["translated"] = outcome(die_with_translated_errors)
            seen["exit"] = outcome(sys.exit, [0], num_proc=1)
            seen["no python"] = outcome(int, num_proc=1, executable="/absent/python")
            seen["no roundel"] = outcome(int, num_proc=1, executable="/bin/false")
            seen["no network"] = outcome(int, num_proc=1, nics="absent0")
            seen["large"] = run(bytes.upper, [b"a" * 30_000_000], num_proc=1) == [b"A" * 30_000_000]
            seen["weights"] = run(on_workers.train)
            seen["too many"] = outcome(int, num_proc=4, start_timeout=2)
        return seen

    with new_cluster(1) as cluster:
        return drive(cluster, driver, variables(1))[0]


def test_training_equals_one_process_also_after_failed_jobs(local):
    assert local["weights"] == [pytest.approx(on_workers.alone(), abs=1e-12)] * 3


def test_large_arguments_and_results_arrive(local):
    assert local["large"]


def test_the_output_reaches_the_driver(local):
    assert sorted(local["stdout"].splitlines()) == ["[0]<stdout>:a line", "[1]<stdout>:a line"]
    assert sorted(local["stderr"].splitlines()) == ["[0]<stderr>:warning", "[1]<stderr>:warning"]


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("raise", r"RuntimeError: rank 2 \(node1\) failed:\n\nTraceback.*KeyError: 'no such col"),
        ("kill", r"RuntimeError: rank 2 \(node1\) was killed by signal 9"),
        ("kill parent", r"RuntimeError: rank 2 \(node1\) was lost with its Spark task"),
        ("linger", r"RuntimeError: rank 1 \(node1\) failed:\n\nTraceback.*KeyError: 'no such col"),
        ("translated", r"RuntimeError: rank 2 \(node1\) was killed by signal 9"),
        ("exit", r"RuntimeError: rank 0 \(node1\) exited without returning a result"),
        ("no python", r"RuntimeError: rank 0 \(node1\) failed:.*No such file.*/absent/python"),
        ("no roundel", r"RuntimeError: rank 0 \(node1\) exited with status 1$"),
        ("no network", r"RuntimeError: .*node1 has no IPv4 address on the interfaces absent0"),
        ("no session", r"RuntimeError: there is no active SparkContext"),
        ("too many", r"TimeoutError: 0 of 4 Spark tasks .* must run all of them at once"),
    ],
)
def test_a_failure_is_named_and_leaves_nothing_running(local, case, message):
    assert re.match(message, local[case], re.DOTALL), local[case]


def test_two_hosts_with_gpus_from_the_tasks_resources(new_cluster, drive):
    def describe():
        from horovod.spark.task import get_available_devices

        return *describe_rank(), get_available_devices()

    def driver():
        from roundel import spark

        settings = {"spark.executor.resource.gpu.amount": 2, "spark.task.resource.gpu.amount": 1}
        with session("spark://10.1.0.1:7077", settings | {"spark.executor.memory": "512m"}) as own:
            # Spark would look again only after 15 s if the executors were not there yet.
            status = own.sparkContext._jsc.sc().statusTracker()
            while len(status.getExecutorInfos()) < 3:
                time.sleep(0.1)
            return spark.run(describe, num_proc=4)

    with contextlib.ExitStack() as daemons, new_cluster(2) as cluster:
        log = daemons.enter_context((cluster.folder / "spark.log").open("w"))

        def start(number, name, *flags):
            command = [*cluster.on(f"node{number}"), SPARK_CLASS, f"org.apache.spark.deploy.{name}"]
            command += ["--host", f"10.1.0.{number}", *flags]
            # They end with their hosts.
            daemons.enter_context(
                subprocess.Popen(command, env=variables(number), stdout=log, stderr=log)
            )

        script = cluster.folder / "gpus"
        script.write_text("""#!/bin/sh\necho '{"name": "gpu", "addresses": ["4", "6"]}'""")
        script.chmod(0o755)
        conf = cluster.folder / "worker.conf"
        prefix = "spark.worker.resource.gpu"
        conf.write_text(f"{prefix}.amount 2\n{prefix}.discoveryScript {script}\n")
        start(1, "master.Master")
        wait_until(lambda: ":7077" in cluster.shell("node1", "ss -ltn"))
        for number in (1, 2):
            flags = ["--cores", "2", "--work-dir", "/run/work", "--properties-file", conf]
            start(number, "worker.Worker", *flags, "spark://10.1.0.1:7077")
        ranks = drive(cluster, driver, variables(1))[0]
    assert [(*each[:2], each[4]) for each in ranks] == [(rank, rank % 2, 6) for rank in range(4)]
    assert {ranks[0][2], ranks[2][2]} == {"node1", "node2"}
    assert all(sorted(each[3].split(",")) == ["4", "6"] for each in ranks)
    assert [each[5] for each in ranks] == [["0"], ["1"]] * 2


def test_the_driver_hears_only_those_who_know_its_key():
    with contextlib.closing(_Server("127.0.0.1")) as server:
        raised(AuthenticationError, Client, ("127.0.0.1", server.port), authkey=b"wrong")
        assert server.events.get()[1] == "lost"
        with Client(("127.0.0.1", server.port), authkey=server.key) as task:
            task.send(("stdout", [b"line"]))
            assert server.events.get()[1:] == ("stdout", [b"line"])


def test_a_task_names_the_driver_that_it_cannot_reach(monkeypatch):
    monkeypatch.setattr(pyspark, "BarrierTaskContext", Mock())
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        task = Task(unheard.getsockname(), b"", b"", None, ())
        raised(ConnectionError, task, (), match="cannot reach the driver at 127.0.0.1:")


def test_run_elastic_says_what_to_use():
    raised(NotImplementedError, horovod.spark.run_elastic, int, match="horovod.spark.run runs")


@pytest.mark.parametrize("module", ["keras", "torch", "lightning", "common.store"])
def test_importing_an_estimator_says_that_there_is_none(module):
    raised(ImportError, importlib.import_module, f"horovod.spark.{module}", match="estimators")
