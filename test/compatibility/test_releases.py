"""What was written against a release still works. Each release's files are in a folder here."""

import json
import re
import sys
from pathlib import Path

import pytest

from interface import describe, describe_flag, resolve
from jobs import ROOT, environment, run

HERE = Path(__file__).parent
LIBRARIES = ROOT / "build/release/lib"


@pytest.fixture(params=sorted(folder.name for folder in HERE.glob("*.*.*")))
def release(request):
    return HERE / request.param


def accepts_every_call(new, old):
    """Whether the parameters `new` take every call that `old` took, with the same defaults."""

    def split(parameters):
        end = next((i for i, each in enumerate(parameters) if each[0] == "*"), len(parameters))
        return parameters[:end], set(parameters[end:]) - {"*"}

    (new_positional, new_rest), (old_positional, old_rest) = split(new), split(old)
    kept, added = new_positional[: len(old_positional)], new_positional[len(old_positional) :]
    return (
        kept == old_positional
        and old_rest <= new_rest | set(added)
        and all("=" in each or each[0] == "*" for each in {*added, *new_rest} - old_rest)
    )


def test_the_comparison_of_parameters_finds_what_would_break_a_call():
    old = ["tensor", "name=None", "*", "timeout=None"]
    assert accepts_every_call(["tensor", "name=None", "op=0", "*", "a=1", "timeout=None"], old)
    for new in (
        ["input", "name=None", "*", "timeout=None"],
        ["tensor", "op=0", "name=None", "*", "timeout=None"],
        ["tensor", "name=''", "*", "timeout=None"],
        ["tensor", "name=None", "*", "timeout=None", "op"],
        ["tensor", "name=None"],
    ):
        assert not accepts_every_call(new, old)


def test_every_python_name_and_argument_is_still_there(release):
    broken = {}
    for path, old in json.loads((release / "interface.json").read_text()).items():
        if path.startswith("-"):
            continue
        try:
            new = describe(resolve(path))
        except (AttributeError, ImportError) as error:
            broken[path] = error
            continue
        is_call = isinstance(old, list) and isinstance(new, list)
        if not (old in (None, new) or (is_call and accepts_every_call(new, old))):
            broken[path] = f"was {old}, is {new}"
    assert broken == {}


def test_every_launcher_flag_is_still_taken(release):
    record = json.loads((release / "interface.json").read_text())
    flags = {key: kind for key, kind in record.items() if key.startswith("-")}
    assert {flag: describe_flag(flag) for flag in flags} == flags
    assert describe_flag("--no-such-flag") == "unknown"


def test_a_c_program_built_with_the_released_header_runs(release, tmp_path):
    program = tmp_path / "program"
    run("cc", HERE / "program.c", f"-I{release}", f"-L{LIBRARIES}", "-lroundel", "-o", program)
    done = run("roundelrun", "-np", 2, program, env=environment(LD_LIBRARY_PATH=LIBRARIES))
    assert done.stdout.count("all checks passed") == 2


def test_the_header_keeps_every_released_function_and_constant(release):
    def declarations(header):
        code = re.sub(r"/\*.*?\*/", "", header.read_text(), flags=re.DOTALL)
        found = re.findall(r"^ROUNDEL_API [^;]*;|ROUNDEL_\w+ = \d+", code, re.MULTILINE)
        return {" ".join(each.split()) for each in found}

    released = declarations(release / "roundel.h")
    assert "ROUNDEL_RECV = 7" in released
    assert released - declarations(ROOT / "bindings/c/include/roundel.h") == set()
    assert (LIBRARIES / "libroundel.so.1").exists()


def test_training_resumes_from_a_released_checkpoint(release):
    program = """if True:
        import sys, torch, roundel.torch as hvd
        from write_checkpoint import make_state, train
        hvd.init()
        resumed, unbroken = make_state(), make_state()
        rest = hvd.load_checkpoint(sys.argv[1], **resumed)
        assert rest == {"step": 2, "position": {"epoch": 1, "seen": [3, 4]}}, rest
        train(**resumed, steps=1)
        train(**unbroken, steps=3)
        torch.testing.assert_close(resumed["model"].state_dict(), unbroken["model"].state_dict())
    """
    run("roundelrun", "-np", 2, sys.executable, "-c", program, release / "checkpoint.pt", cwd=HERE)


def test_the_job_summary_keeps_every_released_key(release, tmp_path):
    run("roundelrun", "-np", 2, "--output-filename", tmp_path, "true")
    old, new = (json.loads((each / "summary.json").read_text()) for each in (release, tmp_path))
    assert new["format"] == old["format"]
    assert new.keys() >= old.keys()
    assert new["ranks"][0].keys() >= old["ranks"][0].keys()
