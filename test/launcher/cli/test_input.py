"""Command lines, host lists, hostfiles and config files."""

import json
import re
import sys

import pytest

import roundel.numpy as hvd
from jobs import environment, run

# These are never contacted, nor looked up: a dry run only compares addresses.
A, B, C = "203.0.113.201", "203.0.113.202", "2001:db8::3"


def placement(*flags):
    return re.findall(r"host (\S+),", run("roundelrun", "--dry-run", *flags).stdout)


def usage_error(*flags):
    done = run("roundelrun", *flags, "echo", "started", check=False)
    assert (done.returncode, done.stdout) == (2, "")
    return done.stderr


def variables(*flags, **given):
    program = "import json, os; print(json.dumps(dict(os.environ)))"
    done = run(
        "roundelrun", "-np", 1, *flags, sys.executable, "-c", program, env=environment(**given)
    )
    return json.loads(done.stdout.partition(":")[2]), done.stderr


def test_a_dry_run_prints_the_placement():
    assert run(
        "roundelrun", "-np=3", f"-H{A}:2,me@{B}:4,[{C}]:1", "--dry-run", "no such"
    ).stdout == (
        f"rank 0: host {A}, local rank 0 of 2, cross rank 0 of 2\n"
        f"rank 1: host {A}, local rank 1 of 2, cross rank 0 of 1\n"
        f"rank 2: host {B}, local rank 0 of 1, cross rank 1 of 2\n"
    )


def test_this_machine_is_one_host_by_any_name():
    assert len(set(placement("-np", 4, "-H", "localhost:1, 127.0.0.1:1,LocalHost,[::1]:1,"))) == 1
    assert placement("-np", 2, "-H", "127.0.0.2,127.0.0.3") == ["127.0.0.2", "127.0.0.3"]


@pytest.mark.parametrize(
    "content",
    [
        f"{A} slots=2\n{B} slots=1\n{C} slots=2\n".encode(),
        f"\ufeff# hosts\r\n\r\n\t{A}:2  # first\r\n{B}\r\n[{C}]:2".encode(),
        f"{A}\r{B}\tSlots = 1 max-slots=4\r{A}\r{C}\xa0max_slots=2\r".encode(),
        f"{A} slots=2\r\n{B}\r\n{C} slots=2\r\n".encode("utf-16"),
    ],
)
def test_a_hostfile_means_the_same_however_it_is_saved(content, tmp_path):
    (tmp_path / "hosts").write_bytes(content)
    assert placement("-np", 5, "-hostfile", tmp_path / "hosts") == [A, A, B, C, C]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (f"{B} slots=two", 'whole number from 0 to 16384, not "two"'),
        (f"{B}:-1", 'not "-1"'),
        (f"{B}:0 slots=2", "given twice"),
        (f"{B} slots=1 max_slots=0", "more than max_slots"),
        (f"{B} 4", 'expected slots=N or max_slots=N, not "4"'),
        (f"{B} slots=", "expected slots=N"),
        (f"{B}:2 slots=2", "given twice"),
        (f"{B} slots=4 max_slots=2", "more than max_slots"),
        ("-oProxyCommand slots=1", 'cannot start with "-"'),
        ("me@-x", 'cannot start with "-"'),
        ("$(id)", "is not a host's name"),
        ("a:2:3", "is not a host's name"),
    ],
)
def test_a_bad_line_is_named_by_its_number(line, words, tmp_path):
    (hosts := tmp_path / "hosts").write_text(f"# hosts\n{A}\n{line}\n")
    message = usage_error("-np", 1, "--hostfile", hosts)
    assert message.startswith(f"roundelrun: {hosts}, line 3: ")
    assert words in message


def test_a_host_without_slots_gets_no_rank(tmp_path):
    assert placement("-np", 2, "-H", f"localhost:0,{A}:0,{B}:1,{A}:1") == [B, A]
    (hosts := tmp_path / "hosts").write_text(f"localhost slots=0\n{A}:0\n{C} max_slots=0\n{B}\n")
    assert placement("-np", 1, "--hostfile", hosts) == [B]
    assert placement("-np", 1, "--min-np", 1, "--hostfile", hosts) == [B]


def test_a_pipe_is_read_up_to_the_limit():
    command = "roundelrun -np 1 --dry-run --hostfile <(echo %s; yes '#' | head -c %d)"
    room = (4 << 20) - len(A) - 1
    assert f"host {A}" in run("bash", "-c", command % (A, room)).stdout
    done = run("bash", "-c", command % (A, 1 << 60), check=False)
    assert done.returncode == 2
    assert "is longer than the limit of 4 MiB" in done.stderr


CONFIG = """\
controller: gloo
params:
  fusion_threshold_mb: 0.5
  cache_capacity: 7  # a comment
  cycle_time_ms: 2
  hierarchical_allreduce: yes
autotune:
stall_check: {enabled: false, warning_time_seconds: "12"}
logging:
  level: ERROR
  with_timestamp: false
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_sets_variables_and_flags_win(encoding, tmp_path):
    (tmp_path / "c.yaml").write_text(CONFIG.replace("  ", "\t"), encoding=encoding, newline="\r\n")
    flags = ["--cache-capacity", 9, "--config-file", tmp_path / "c.yaml", "--log-with-timestamp"]
    values, printed = variables(*flags, ROUNDEL_FUSION_THRESHOLD=1)
    expected = {
        "FUSION_THRESHOLD": "524288",
        "CACHE_CAPACITY": "9",
        "CYCLE_TIME": "2",
        "HIERARCHICAL_ALLREDUCE": "1",
        "STALL_CHECK_DISABLE": "1",
        "STALL_CHECK_TIME_SECONDS": "12",
        "LOG_LEVEL": "ERROR",
        "LOG_HIDE_TIME": "0",
    }
    for prefix in ("ROUNDEL_", "HOROVOD_"):
        assert {name: values[prefix + name] for name in expected} == expected
    assert printed == ""


def test_an_unknown_key_gets_a_warning_and_the_rest_of_the_file_applies(tmp_path):
    (config := tmp_path / "c.yaml").write_text(
        "verbose: true\nlibrary_options:\n  ccl_bgt_affinity: 1\n  num_nccl_streams: 2\n"
        "parms: {cache_capacity: [3]}\n"
    )
    values, printed = variables("--config-file", config)
    assert values["HOROVOD_NUM_NCCL_STREAMS"] == "2"
    assert "HOROVOD_CACHE_CAPACITY" not in values
    assert re.findall(r'line (\d): ignoring the unknown key "(\S+)"; expected one of', printed) == [
        ("1", "verbose"),
        ("5", "parms"),
        ("3", "library_options.ccl_bgt_affinity"),
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("{controller: gloo}\n,", "line 2: expected a key"),
        ("params:\n  cache_capacity: many", 'line 2: params.cache_capacity: the value is "many"'),
        ("params:\n  cache_capacity: [1]", "line 2: params.cache_capacity: it takes a single"),
        ("autotune:\n\n  enabled: maybe", "line 3: autotune.enabled: the value is"),
        ("controller: mpi\ncontroller: gloo", "line 2: controller is given twice"),
        ("controller: nccl", "line 1: controller: the value is"),
        ("params: 3", "line 1: expected one of the keys"),
        ("params: {a: [\n", "line 2: "),
    ],
)
def test_a_bad_config_file_is_refused_by_line(text, words, tmp_path):
    (config := tmp_path / "c.yaml").write_text(text)
    assert f"{config}, {words}" in usage_error("-np", 1, "--config-file", config)


def test_every_flag_of_horovodrun_is_taken():
    flags = """--verbose --disable-cache --start-timeout 9 -p 22 --network-interface lo --tcp --gloo
        --fusion-threshold-mb 2 --cycle-time-ms 0.5 --cache-capacity 0 --hierarchical-allreduce
        --no-hierarchical-allgather --torus-allreduce --autotune --autotune-log-file log.csv
        --autotune-warmup-samples 1 --autotune-steps-per-sample 1 --autotune-bayes-opt-max-samples 1
        --autotune-gaussian-process-noise 0.1 --timeline-filename t.json --timeline-mark-cycles
        --no-stall-check --stall-check --stall-check-warning-time-seconds 1 --no-mpi-threads-disable
        --stall-check-shutdown-time-seconds 2 --num-nccl-streams 1 --thread-affinity 0,1
        --gloo-timeout-seconds 3 --log-level error --log-hide-timestamp -x GIVEN=a=b -x EMPTY=
        --mpi-args --some-flag --binding-args=--other"""
    values, printed = variables(*flags.split())
    names = ["ROUNDEL_STALL_CHECK_DISABLE", "HOROVOD_HIERARCHICAL_ALLGATHER", "NCCL_IB_DISABLE"]
    assert [values[name] for name in [*names, "GIVEN", "EMPTY"]] == ["0", "0", "1", "a=b", ""]
    assert "--cycle-time-ms has no effect" in printed
    assert "--cache-capacity" not in printed


def test_mpirun_gets_its_arguments():
    flags = ["--binding-args", "--bind-to hwthread", "--mpi-args", "-x 'MY_PATH=a $b' -x UNSET"]
    values, printed = variables("--gloo", *flags, MY_PATH="old")
    assert values["MY_PATH"] == "a $b"
    assert "these have no effect: --bind-to hwthread" in printed
    done = run("roundelrun", "-np", 1, *flags, "nproc")
    assert done.stdout == "[0]<stdout>:1\n"
    done = run("roundelrun", "-np", 1, "--mpi", "--mpi-args=--frobnicate", "true", check=False)
    assert done.returncode == 1
    assert "--frobnicate" in done.stderr
    assert "mpirun exited with status" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", "-np is required"),
        ("-np 0", '-np is "0"'),
        ("-np two", '-np is "two"'),
        ("-np 2 --frobnicate", "unknown option --frobnicate"),
        ("-np 2 --start-timeout soon", '--start-timeout is "soon"'),
        ("-np 2 --cache-capacity -1", '--cache-capacity: the value is "-1"'),
        ("-np 2 --mpi --gloo", "excludes"),
        ("-np 2 -H a:2 --hostfile b", "excludes"),
        (f"-np 4 -H {A}:1,{B}:2", "-np asks for 4 ranks, but the hosts have 3 slots"),
        ("-np 1 -H -oProxyCommand=x", 'cannot start with "-"'),
        ("-np 1 -H ,", "names no host"),
        ("-np 1 -H localhost:0", "-np asks for 1 ranks, but the hosts have 0 slots"),
        ("-np 1 --hostfile /dev/zero", "/dev/zero is longer than the limit of 4 MiB"),
        ("-np 1 --config-file /dev/zero", "/dev/zero is longer than the limit of 4 MiB"),
        ("-np 1 -i /dev/zero", "/dev/zero is longer than the limit of 4 MiB"),
        ("-np 1 --hostfile /no/such", "cannot read /no/such: No such file"),
        ("-np 1 --config-file /", "cannot read /: Is a directory"),
        ("-np 1 -i /no/key", "cannot read /no/key"),
        ("-np 1 -p 70000", "--ssh-port"),
        ("-np 1 -x NO_SUCH_VARIABLE", "is not set"),
        ("-np 1 --mpi-args 'x", "a quote is not closed"),
        ("-np 1 --output-filename /dev/null/logs", "cannot write /dev/null/logs/rank.0/stdout"),
        ("-np 1 --jsrun", "does not support LSF"),
        ("-np 1 --min-np 0", '--min-np is "0"'),
        ("-np 3 --min-np 1 --max-np 2", "--max-np is 2, which is less than -np"),
        ("-np 1 --min-np 3 --max-np 2", "--max-np is 2, which is less than --min-np"),
        ("-np 1 --torch-backend gloo", '--torch-backend: the value is "gloo"'),
        ("-np 1 --min-np 1 --torch-backend roundel", "must name Roundel's back end itself"),
        ("-np 2 --spares 1", "--spares needs --respawn"),
        ("-np 2 --respawn -1", "--respawn"),
        ("-np 2 --respawn 1 --max-np 3", "--max-np cannot differ"),
        ("-np 2 --respawn 1 --min-np 3", "--min-np cannot be more"),
        ("-np 2 --respawn 1 --spares 1 -H a:2", "ask for 3 workers, but the hosts have 2 slots"),
        ("-np 1 --min-np 1 --mpi", "an elastic job cannot use MPI"),
        ("-np 1 --min-np 1 --reset-limit -1", '--reset-limit is "-1"'),
        ("-np 1 --min-np 1 --elastic-timeout soon", '--elastic-timeout is "soon"'),
        ("-np 1 --min-np 1 --blacklist-cooldown-range 9 3", "0 < MIN <= MAX"),
        ("-np 1 --min-np 1 --blacklist-cooldown-range 9", "--blacklist-cooldown-range"),
        ("-np 1 -H a --host-discovery-script b", "excludes"),
        ("-np 1 --host-discovery-script=", "--host-discovery-script"),
        ("-np 1 -x ROUNDEL_CPU_OPERATIONS=pigeon", 'ROUNDEL_CPU_OPERATIONS is "pigeon"'),
    ],
)
def test_a_bad_command_line_is_refused_by_name(flags, words):
    assert words in usage_error(*flags.split())


def test_check_build():
    printed = run("roundelrun", "-cb").stdout
    assert "Available Frameworks:\n    [X] TensorFlow\n    [X] PyTorch\n" in printed
    assert "[X] JAX" in printed
    assert "Available Controllers:\n    [X] MPI\n    [X] Gloo\n" in printed
    assert ("[X] NCCL" in printed) == hvd.cuda_built()
