"""The installed wheel, the installation for C, and the build's own errors."""

import importlib.metadata
import re
import shutil
import sys
from pathlib import Path

import pytest

import roundel
from jobs import ROOT, environment, run

PACKAGE = Path(roundel.__file__).parent
BASIC_LIBRARIES = re.compile(r"libc\.|libm\.|libgcc_s\.|libstdc\+\+\.|ld-linux|linux-vdso")


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    installed = tmp_path_factory.mktemp("installed")
    run("cmake", "--install", ROOT / "build/release", "--prefix", installed / "before the move")
    return (installed / "before the move").rename(installed / "prefix")


def assert_example_runs(prefix, program):
    env = environment(LD_LIBRARY_PATH=next(prefix.glob("**/libroundel.so")).parent)
    for flags in ([], ["--mpi"]):
        done = run(prefix / "bin/roundelrun", "-np", 3, *flags, program, env=env)
        assert done.stdout.count("3 ranks, whose numbers add up to 3") == 3


def test_the_c_example_builds_with_the_cmake_package(prefix, tmp_path):
    run("cmake", "-S", ROOT / "examples/c", "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", tmp_path)
    assert_example_runs(prefix, tmp_path / "allreduce")


def test_the_c_example_builds_as_strict_c99_with_pkg_config(prefix, tmp_path):
    env = environment(PKG_CONFIG_PATH=next(prefix.glob("**/roundel.pc")).parent)
    flags = run("pkg-config", "--cflags", "--libs", "roundel", env=env).stdout.split()
    strict = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
    run("cc", *strict, ROOT / "examples/c/allreduce.c", *flags, "-o", tmp_path / "allreduce")
    assert_example_runs(prefix, tmp_path / "allreduce")


def test_the_library_exports_the_header_and_nothing_else(prefix):
    header = (prefix / "include/roundel.h").read_text()
    declared = set(re.findall(r"^ROUNDEL_API .*?(roundel_\w+)\(", header, re.MULTILINE))
    for library in (next(prefix.glob("**/libroundel.so")), PACKAGE / "_lib/libroundel.so"):
        assert set(run("nm", "-D", "--defined-only", "-j", library).stdout.split()) == declared


def test_the_wheel_serves_every_python_and_needs_nothing_installed():
    assert "Tag: cp311-abi3-" in importlib.metadata.distribution("roundel").read_text("WHEEL")
    launcher = shutil.which("roundelrun", path=environment()["PATH"])
    for binary in (PACKAGE / "_native.abi3.so", launcher, *PACKAGE.glob("_lib/*_nccl.so")):
        for line in run("ldd", binary).stdout.splitlines():
            assert BASIC_LIBRARIES.search(line) or f"=> {PACKAGE}/" in line


def test_no_installation_has_the_mocks_for_cuda_and_nccl(prefix):
    files = [*importlib.metadata.files("roundel"), *prefix.rglob("*")]
    assert [file for file in files if file.name.startswith(("libcuda", "libnccl"))] == []


def test_without_its_mpi_plugin_the_wheel_works_and_says_what_is_missing(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "roundel", ignore=shutil.ignore_patterns("*_mpi.so"))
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


def test_missing_build_dependencies_are_named_with_their_command(tmp_path):
    names = ("hwy", "CLI11", "MPI", "CUDAToolkit")
    hidden = [f"-DCMAKE_DISABLE_FIND_PACKAGE_{name}=ON" for name in names]
    done = run("cmake", "-S", ROOT, "-B", tmp_path, *hidden, check=False)
    assert done.returncode != 0
    assert "sudo apt-get install libhwy-dev libcli11-dev" in done.stderr
    assert re.search(r"CMake Warning .*\n  NCCL is left out", done.stderr)


@pytest.mark.parametrize("include", ['"runtime/engine.h"', "<ops/work.h>", '"../base/ids.h"'])
def test_the_build_refuses_an_include_from_a_layer_that_is_not_listed(include, tmp_path):
    source = tmp_path / "kernel.cc"
    source.write_text(f'#include <vector>\n#include "base/ids.h"\n#include {include}\n')
    options = ["-DLAYER=ops/kernels", "-DUSES=base", f"-DFILES={source}"]
    done = run("cmake", *options, "-P", ROOT / "cmake/check_includes.cmake", check=False)
    assert done.returncode != 0
    assert re.findall(r"includes\s+(\S+),", done.stderr) == [include[1:-1]]
