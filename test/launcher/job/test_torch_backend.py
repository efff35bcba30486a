"""--torch-backend, with scripts that know nothing of Roundel."""

import json
import os
import sys

import pytest

from jobs import environment, run

FLAG = ["--torch-backend", "roundel"]
NOTICE = "torch.distributed uses Roundel in place of"
UNUSED = "--torch-backend had no effect"


def launch(program, *flags, ranks=1, python=(), check=True, **variables):
    command = ["roundelrun", "-np", ranks, *flags, sys.executable, *python, "-c", program]
    return run(*command, check=check, env=environment(GLOO_SOCKET_IFNAME="lo", **variables))


def printed(done):
    return [json.loads(line.partition(":")[2]) for line in done.stdout.splitlines()]


def test_every_request_for_gloo_or_nccl_gets_roundel():
    program = """if True:
        import json, torch
        from torch.distributed import all_reduce, get_backend, init_process_group, new_group
        from datetime import timedelta
        init_process_group("nccl")
        names = (None, "gloo", "NCCL", "cpu:gloo,cuda:nccl")
        groups = [None, *(new_group(backend=name) for name in names)]
        groups.append(new_group([0, 1], timedelta(minutes=5), "gloo"))
        total = torch.ones(1)
        for group in groups:
            all_reduce(total, group=group)
        print(json.dumps([total.item(), *map(get_backend, groups)]))
    """
    done = launch(program, *FLAG, ranks=2)
    assert printed(done) == [[2**6, *["roundel"] * 6]] * 2
    assert done.stderr.count(NOTICE) == 1
    assert f'[0]<stderr>:roundel: {NOTICE} "nccl"\n' in done.stderr
    assert UNUSED not in done.stderr


SHOW_BACKEND = """if True:
    import json, torch.distributed as dist
    dist.init_process_group({})
    print(json.dumps(dist.get_backend()))
    dist.destroy_process_group()
"""


def test_a_python_that_cannot_make_the_replacement_fails():
    path = os.pathsep.join(sys.path)
    done = launch(SHOW_BACKEND.format("'gloo'"), *FLAG, python=["-S"], check=False, PYTHONPATH=path)
    assert (done.returncode, done.stdout) == (1, "")
    assert "--torch-backend needs a Python that has Roundel installed" in done.stderr


@pytest.mark.long
def test_the_default_gets_roundel_also_in_an_isolated_python():
    done = launch(SHOW_BACKEND.format(""), *FLAG, python=["-I"])
    assert printed(done) == ["roundel"]
    assert f"{NOTICE} the default back end" in done.stderr


@pytest.mark.long
def test_without_the_flag_gloo_is_gloo():
    done = launch(SHOW_BACKEND.format("'gloo'"))
    assert printed(done) == ["gloo"]
    assert NOTICE not in done.stderr


@pytest.mark.long
def test_another_back_end_is_kept():
    program = "from torch.testing._internal.distributed.fake_pg import FakeStore\n"
    program += SHOW_BACKEND.format("'fake', store=FakeStore(), rank=0, world_size=1")
    done = launch(program, *FLAG)
    assert printed(done) == ["fake"]
    assert UNUSED in done.stderr


@pytest.mark.long
def test_an_invalid_variable_stops_the_script():
    done = launch(SHOW_BACKEND.format("'gloo'"), check=False, ROUNDEL_TORCH_BACKEND="yes")
    assert (done.returncode, done.stdout) == (1, "")
    assert 'ROUNDEL_TORCH_BACKEND is "yes"; it must be roundel' in done.stderr


@pytest.mark.parametrize("is_on", [False, True])
def test_a_script_starts_as_it_would_without_the_flag(is_on, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("OWNER = 'user'")
    (config := tmp_path / "c.yaml").write_text("library_options: {torch_backend: roundel}")
    program = """if True:
        import json, os, sys
        loaded = [name for name in sys.modules if "roundel" in name or name == "torch"]
        variables = [os.environ.get(name) for name in ("GLOO_SOCKET_IFNAME", "NCCL_NET")]
        print(json.dumps([loaded, variables, sys.modules["sitecustomize"].OWNER]))
    """
    done = launch(program, *(["--config-file", config] if is_on else []), PYTHONPATH=tmp_path)
    loaded = ["_roundel_torch_backend"] if is_on else []
    assert printed(done) == [[loaded, ["lo", os.environ.get("NCCL_NET")], "user"]]
    assert done.stderr.count(UNUSED) == is_on
