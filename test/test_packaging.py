"""The installation for C, and the build's own errors."""

import importlib.metadata
import re
import shutil
import sys
from pathlib import Path

import pytest

import roundel
from jobs import ROOT, environment, run

PACKAGE = Path(roundel.__file__).parent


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


def test_no_installation_has_the_mocks_for_cuda_and_nccl(prefix):
    files = [*importlib.metadata.files("roundel"), *prefix.rglob("*")]
    assert [file for file in files if file.name.startswith(("libcuda", "libnccl"))] == []


def test_missing_build_dependencies_are_named_with_their_command(tmp_path):
    names = ("hwy", "CLI11", "MPI", "CUDAToolkit")
    hidden = [f"-DCMAKE_DISABLE_FIND_PACKAGE_{name}=ON" for name in names]
    done = run("cmake", "-S", ROOT, "-B", tmp_path, *hidden, check=False)
    assert done.returncode != 0
    assert "sudo apt-get install libhwy-dev libcli11-dev" in done.stderr
    assert re.search(r"CMake Warning .*\n  NCCL is left out", done.stderr)


def failure_of_pip(*options, **variables):
    """Returns pip's output, in one line, from a build that must fail with one error."""
    pip = [sys.executable, "-m", "pip", "wheel", "--no-build-isolation", "--no-deps", ROOT]
    settings = [f"--config-settings=cmake.define.{each}" for each in options]
    done = run(*pip, *settings, env=environment(**variables), check=False)
    assert done.returncode != 0
    assert done.stderr.count("CMake Error") == 1, done.stderr
    return " ".join(done.stderr.split())


def test_without_a_compiler_pip_names_all_that_the_build_needs(tmp_path):
    for program in ("cmake", "ninja"):
        (tmp_path / program).symlink_to(shutil.which(program))
    output = failure_of_pip(PATH=tmp_path, CC="", CXX="")
    named = re.search(r"sudo apt-get install ([a-z0-9+\- ]+) Call Stack", output)[1].split()
    dependencies = (ROOT / "third_party/dependencies.cmake").read_text()
    needed = re.findall(r'roundel_find(?:_archive)?\("[^"]*" ([\w-]+)', dependencies)
    assert sorted(named) == sorted(["g++", *needed])


def test_pip_names_missing_libraries_and_notices_in_one_message(tmp_path):
    for library in ("boost", "libsodium", "libstdc++", "nlohmann-json"):
        (tmp_path / library).touch()
    hidden = [f"CMAKE_DISABLE_FIND_PACKAGE_{name}=ON" for name in ("hwy", "CLI11", "MPI")]
    output = failure_of_pip(*hidden, f"ROUNDEL_NOTICES={tmp_path}")
    assert "sudo apt-get install libhwy-dev libcli11-dev" in output
    assert "The wheel lacks the notices of yaml-cpp." in output


@pytest.mark.parametrize("include", ['"runtime/engine.h"', "<ops/work.h>", '"../base/ids.h"'])
def test_the_build_refuses_an_include_from_a_layer_that_is_not_listed(include, tmp_path):
    source = tmp_path / "kernel.cc"
    source.write_text(f'#include <vector>\n#include "base/ids.h"\n#include {include}\n')
    options = ["-DLAYER=ops/kernels", "-DUSES=base", f"-DFILES={source}"]
    done = run("cmake", *options, "-P", ROOT / "cmake/check_includes.cmake", check=False)
    assert done.returncode != 0
    assert re.findall(r"includes\s+(\S+),", done.stderr) == [include[1:-1]]
