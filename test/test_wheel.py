"""The installed wheel, whether the scripts have built it for development or for a release."""

import importlib.metadata
import re
import shutil
import sys
from pathlib import Path

import pytest

from jobs import environment, run
from package import PACKAGE, copy_package

LIBRARIES = [PACKAGE / "_native.abi3.so", *sorted(PACKAGE.glob("_lib/libroundel*.so"))]
LAUNCHER = Path(shutil.which("roundelrun", path=environment()["PATH"]))

each_library = pytest.mark.parametrize("binary", LIBRARIES, ids=lambda path: path.name)
each_binary = pytest.mark.parametrize("binary", [*LIBRARIES, LAUNCHER], ids=lambda path: path.name)


def test_the_wheel_serves_every_python():
    assert "Tag: cp39-abi3-" in importlib.metadata.distribution("roundel").read_text("WHEEL")


@each_binary
def test_a_binary_needs_only_the_wheel_and_the_c_library(binary):
    entries = run("readelf", "--dynamic", binary).stdout
    for needed in re.findall(r"Shared library: \[(.*)\]", entries):
        assert re.match(r"lib(c|m|dl|rt|pthread|gcc_s|roundel)\.so|libhwy|ld-linux", needed)
    for paths in re.findall(r"Library r(?:un)?path: \[(.+)\]", entries):
        assert all(path.startswith("$ORIGIN") for path in paths.split(":"))
    assert "not found" not in run("ldd", binary).stdout


@each_binary
def test_a_binary_is_linked_to_every_part_of_glibc_that_it_uses(binary):
    """Before glibc 2.34 the parts are separate libraries, and only a linked one gives versions."""
    unversioned = re.findall(r" U (\w+)$", run("nm", "-D", binary).stdout, re.MULTILINE)
    ours = r"_?Py|roundel_|O?MPI_|ompi_|_ZN3hwy"
    assert [name for name in unversioned if not re.match(ours, name)] == []


@each_library
def test_a_library_exports_no_c_plus_plus(binary):
    """A framework in the same process would otherwise bind to the wheel's standard library."""
    for name in run("nm", "-D", "--defined-only", "-j", binary).stdout.split():
        assert name.startswith(("roundel_", "PyInit_"))


def test_the_wheel_has_the_notices_of_its_libraries():
    files = importlib.metadata.files("roundel")
    notices = {file.name: file.read_text() for file in files if file.parent.name == "licenses"}
    terms = {
        "boost": "Boost Software License",
        "cli11": "University of Cincinnati",
        "highway": "Apache",
        "libsodium": "Frank Denis",
        "libstdc++": "GCC RUNTIME LIBRARY EXCEPTION",
        "nlohmann-json": "Niels Lohmann",
        "yaml-cpp": "Jesse Beder",
    }
    assert notices.keys() == terms.keys()
    assert [name for name, words in terms.items() if words not in notices[name]] == []


def test_without_its_mpi_plugin_the_wheel_works_and_says_what_is_missing(tmp_path):
    copy_package(tmp_path, "*_mpi.so")
    program = "import roundel.numpy as hvd; hvd.init(); print(hvd.mpi_built(), hvd.allreduce(2))"
    job = ["-np", 2, sys.executable, "-c", program]
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe"]
    for launcher in (["roundelrun"], mpirun):
        assert run(*launcher, *job, cwd=tmp_path).stdout.count("False") == 2
    done = run("roundelrun", "-x", "ROUNDEL_CPU_OPERATIONS=mpi", *job, cwd=tmp_path, check=False)
    assert "sudo apt-get install libopenmpi-dev" in done.stderr


def test_a_horovod_program_runs_unchanged():
    program = """if True:
        import horovod.torch as hvd, torch
        from horovod.common.exceptions import HorovodInternalError, HostsUpdatedInterrupt
        from horovod.torch.compression import Compressor
        from horovod.torch.mpi_ops import Sum
        hvd.init()
        print(hvd.allreduce(torch.ones(1), op=Sum), issubclass(hvd.PeerError, HorovodInternalError))
    """
    done = run("horovodrun", "-np", 2, "-H", "localhost:2", sys.executable, "-c", program)
    assert done.stdout.count(":tensor([2.]) True\n") == 2
