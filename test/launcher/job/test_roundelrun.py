import json
import os
import pty
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import roundel
from jobs import HANG_TIMEOUT, environment, run, state_of, wait_until

HOST = os.uname().nodename


def python(ranks, program, *flags):
    return ["roundelrun", "-np", str(ranks), *flags, sys.executable, "-c", f"if True:\n{program}"]


@pytest.fixture
def launch():
    """Starts a job whose ranks each print a line of pids, and returns the launcher and the pids."""
    launchers = []

    def start(ranks, program, *flags):
        launcher = subprocess.Popen(
            python(ranks, program, *flags),
            env=environment(),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        launchers.append(launcher)
        lines = [launcher.stdout.readline() for _ in range(ranks)]
        return launcher, [int(pid) for line in lines for pid in line.split(":")[1].split()]

    yield start
    for launcher in launchers:
        with launcher:
            launcher.kill()


def test_ranks_get_their_variables_and_the_unchanged_command():
    words = ["a b", "'$HOME'", "", "-np", "--help", "--"]
    program = """
        import os, sys
        names = ["ROUNDEL_RANK", "HOROVOD_RANK", "HOROVOD_LOCAL_SIZE", "ROUNDEL_START_TIMEOUT"]
        print([os.environ[name] for name in names], sys.argv[1:], repr(sys.stdin.read()))
    """
    done = run(*python(2, program, "--start-timeout=7"), *words, input="typed")
    assert sorted(done.stdout.splitlines()) == [
        f"[0]<stdout>:['0', '0', '2', '7'] {words} 'typed'",
        f"[1]<stdout>:['1', '1', '2', '7'] {words} ''",
    ]


def test_long_lines_written_in_pieces_stay_whole():
    program = """
        import os
        digit = os.environ["ROUNDEL_RANK"].encode()
        for _ in range(20):
            for _ in range(50):
                os.write(1, digit * 4000)
            os.write(1, b"\\n")
        os.write(2, b"\\nwindows\\r\\n\\r10%\\r20%\\rno end")
    """
    done = run(*python(3, program))
    for rank in "012":
        assert done.stdout.splitlines().count(f"[{rank}]<stdout>:{rank * 200_000}") == 20
        errors = [line[12:] for line in done.stderr.splitlines() if line[1] == rank]
        assert errors == ["", "windows", "10%", "20%", "no end"]
    assert len(done.stdout.splitlines()) == 60


def test_a_progress_bar_redraws_in_place_on_a_terminal():
    ours, theirs = pty.openpty()
    command = ["roundelrun", "-np", "1", "printf", r"\r10\r20\r\ndone\n"]
    subprocess.run(command, stdout=theirs, env=environment(), timeout=HANG_TIMEOUT, check=True)
    shown = b""
    while not shown.endswith(b"done\r\n"):
        shown += os.read(ours, 1000)
    os.close(ours)
    os.close(theirs)
    assert shown.replace(b"\x1b[K[0]<stdout>:", b"|") == b"|10\r|20\r\r\n|done\r\n"


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        (
            "raise KeyError('boom')",
            "exited with status 1; its last line on stderr was: KeyError: 'boom'",
        ),
        ("os.kill(os.getpid(), 9)", "was killed by SIGKILL"),
        ("sys.exit(0)", "left the job"),
        ("os.kill(os.getpid(), 19)", "froze"),
    ],
)
def test_the_last_line_names_the_first_cause(failure, cause):
    # Rank 2 is the first to exit, but only because it has lost rank 1. Rank 0 never notices.
    program = f"""
        import atexit, os, sys, time
        if os.environ["ROUNDEL_RANK"] == "1":
            atexit.register(time.sleep, 0.5)
        import roundel.numpy as hvd
        hvd.init()
        print(os.getpid())
        hvd.barrier()
        if hvd.rank() == 1:
            {failure}
        time.sleep(1000) if hvd.rank() == 0 else hvd.barrier()
    """
    done = run(*python(3, program), check=False, env=environment(ROUNDEL_PEER_TIMEOUT=2))
    assert done.returncode == 1
    assert "[2]<stderr>:roundel.common.exceptions.PeerError" in done.stderr
    last = done.stderr.splitlines()[-1]
    assert last.startswith("roundelrun: ")
    assert f"rank 1 ({HOST}) {cause}" in last
    assert not any(state_of(int(line.split(":")[1])) for line in done.stdout.splitlines())


WITH_CHILDREN = """
    import os, signal, subprocess, time
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    child = subprocess.Popen(["sleep", "1000"])
    daemon = subprocess.Popen(["sleep", "1000"], start_new_session=True)
    print(os.getpid(), child.pid, daemon.pid)
"""


def test_nothing_is_left_after_a_job_that_succeeds(launch):
    launcher, pids = launch(2, WITH_CHILDREN)
    assert launcher.wait(HANG_TIMEOUT) == 0
    assert not any(map(state_of, pids))


@pytest.mark.parametrize("target", ["launcher", "agent"])
def test_nothing_is_left_after_sigkill(launch, target):
    launcher, pids = launch(2, WITH_CHILDREN + "    time.sleep(1000)")
    agent = int(Path(f"/proc/{pids[0]}/stat").read_text().rpartition(")")[2].split()[1])
    os.kill(launcher.pid if target == "launcher" else agent, signal.SIGKILL)
    wait_until(lambda: not any(map(state_of, [agent, *pids])))
    assert launcher.wait(HANG_TIMEOUT) != 0


def test_ranks_may_save_after_sigint_and_are_then_killed(launch):
    program = """
        import os, signal, time
        signal.signal(signal.SIGINT, lambda *_: os.write(1, b"saved\\n"))
        print(os.getpid())
        time.sleep(1000)
    """
    launcher, pids = launch(2, program, "--grace-period", "1")
    launcher.send_signal(signal.SIGINT)
    output, errors = launcher.communicate(timeout=HANG_TIMEOUT)
    assert (launcher.returncode, output.count("saved")) == (130, 2)
    assert errors == "roundelrun: the job was stopped by SIGINT\n"
    assert not any(map(state_of, pids))


def test_a_program_inside_a_wrapper_script_may_save_too():
    saver = "trap 'sleep 1.5; echo saved; exit' TERM; sleep 99 & wait"
    done = run(
        "roundelrun", "-np", 1, "--timeout", 1, "sh", "-c", 'sh -c "$0"; :', saver, check=False
    )
    assert done.stdout == "[0]<stdout>:saved\n"


def test_output_that_outlives_its_rank_is_passed_on():
    done = run("roundelrun", "-np", 1, "sh", "-c", "(sleep 0.1; echo late) &")
    assert done.stdout == "[0]<stdout>:late\n"


@pytest.mark.parametrize("victim", ["rank", "mpirun", "agent"])
@pytest.mark.long_except("mpirun")
def test_open_mpi_leaves_no_files_after_a_kill(victim, tmp_path):
    program = f"""
        import os, roundel.numpy as hvd
        from pathlib import Path
        hvd.init()
        if hvd.rank() == 0:
            Path(os.environ["TMPDIR"], "maps").write_text(Path("/proc/self/maps").read_text())
        hvd.barrier()
        agent = os.getppid()
        children = Path(f"/proc/{{agent}}/task/{{agent}}/children").read_text().split()
        if hvd.rank() == 0:
            os.kill(dict(rank=os.getpid(), mpirun=int(children[0]), agent=agent)["{victim}"], 9)
            os._exit(1)
        hvd.barrier()
    """
    done = run(*python(2, program, "--mpi"), check=False, env=environment(TMPDIR=tmp_path))
    assert done.returncode == 1
    assert [each.name for each in tmp_path.iterdir()] == ["maps"]
    segments = [Path(w) for w in (tmp_path / "maps").read_text().split() if "_segment." in w]
    assert segments
    assert not any(each.parent.exists() for each in segments)


def test_the_death_of_mpirun_is_named():
    program = """
        import os, time, roundel.numpy as hvd
        hvd.init()
        for child in open(f"/proc/{os.getppid()}/task/{os.getppid()}/children").read().split():
            if int(child) != os.getpid():
                os.kill(int(child), 9)
        time.sleep(1)
        os._exit(1)
    """
    done = run(*python(1, program, "--mpi"), check=False)
    assert "after mpirun was killed by SIGKILL" in done.stderr.splitlines()[-1]


def test_ctrl_z_suspends_the_whole_job(launch):
    launcher, pids = launch(2, "    import os, time; print(os.getpid()); time.sleep(1000)")
    launcher.send_signal(signal.SIGTSTP)
    wait_until(lambda: {state_of(pid) for pid in [launcher.pid, *pids]} == {"T"})
    launcher.send_signal(signal.SIGCONT)
    wait_until(lambda: {state_of(pid) for pid in pids} == {"S"})


def test_the_job_ends_when_nobody_reads_its_output(launch):
    launcher, pids = launch(1, "    import os\n    while True: print(os.getpid())")
    launcher.stdout.close()
    assert launcher.wait(HANG_TIMEOUT) != 0
    assert not any(map(state_of, pids))


def test_a_missing_program_is_named():
    assert "no command to run" in run("roundelrun", "-np", 2, check=False).stderr
    done = run("roundelrun", "-np", 2, "no-such-program", check=False)
    assert done.returncode == 1
    assert 'cannot run "no-such-program": No such file or directory' in done.stderr


def test_each_rank_gets_its_logs_and_the_job_a_summary(tmp_path):
    script = "echo out; printf err >&2; test $ROUNDEL_RANK != 7 || exit 3"
    flags = ["--output-filename", tmp_path / "logs", "-prefix-timestamp"]
    done = run("roundelrun", "-np", 11, *flags, "sh", "-c", script, check=False)
    for stream, text in (("stdout", "out"), ("stderr", "err")):
        line = (tmp_path / "logs/rank.07" / stream).read_text()
        stamp, _, rest = line.partition("[")
        assert time.strptime(stamp)
        assert rest == f"7]<{stream}>:{text}\n"
        assert line in getattr(done, stream)

    summary = json.loads((tmp_path / "logs/summary.json").read_text())
    assert done.stderr.endswith(f"roundelrun: {summary['first_cause']}\n")
    assert (summary["exit_status"], summary["failed_rank"], summary["format"]) == (1, 7, 1)
    assert [rank["exit_status"] for rank in summary["ranks"]] == [0] * 7 + [3] + [0] * 3
    assert all(0 <= rank["seconds"] <= summary["seconds"] for rank in summary["ranks"])
    assert {rank["host"] for rank in summary["ranks"]} == {HOST}


def test_a_log_that_cannot_be_written_is_reported_once_and_loses_no_output(tmp_path):
    (tmp_path / "rank.0").mkdir()
    (tmp_path / "rank.0/stdout").symlink_to("/dev/full")
    script = "echo 1; sleep 0.1; echo 2"
    done = run("roundelrun", "-np", 1, "--output-filename", tmp_path, "sh", "-c", script)
    assert done.stdout == "[0]<stdout>:1\n[0]<stdout>:2\n"
    assert done.stderr.count("No space left on device") == 1


def test_thirty_two_ranks_start_reduce_and_exit():
    program = "    import roundel.numpy as hvd; hvd.init(); print(hvd.allreduce(1, op=hvd.Sum))"
    assert run(*python(32, program)).stdout.count(":32\n") == 32


def test_version_and_help():
    assert run("roundelrun", "--version").stdout == f"{roundel.__version__}\n"
    assert "roundelrun -np 2 python train.py" in run("roundelrun", "--help").stdout


@pytest.mark.parametrize("flag", ["--gloo", "--mpi"])
def test_a_frozen_rank_fails_the_job_even_if_the_others_succeed(flag):
    program = """
        import os, signal, roundel.numpy as hvd
        hvd.init()
        if hvd.rank() == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
    """
    env = environment(ROUNDEL_PEER_TIMEOUT=1)
    done = run(*python(2, program, flag), check=False, env=env)
    assert done.returncode == 1
    assert f"rank 1 ({HOST}) froze" in done.stderr.splitlines()[-1]


def test_mpi_does_not_keep_a_rank_from_exiting_for_ever():
    program = """if True:
        import time, roundel.numpy as hvd
        hvd.init()
        rank = hvd.rank()
        hvd.shutdown()
        time.sleep(1000 * rank)
    """
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-np", 2]
    env = environment(ROUNDEL_STALL_SHUTDOWN_TIME_SECONDS=0.5)
    done = run(*mpirun, sys.executable, "-c", program, check=False, env=env)
    assert "some ranks have not exited within 0.5 s" in done.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_reader_that_has_stopped_reading_does_not_keep_the_job_alive(launch, number):
    launcher, pids = launch(
        1, "    import os\n    while True: print(os.getpid(), ' ' * 999)", "--grace-period=1"
    )
    time.sleep(0.5)  # For every buffer to fill.
    launcher.send_signal(number)
    wait_until(lambda: not any(map(state_of, pids)))
    assert launcher.wait(HANG_TIMEOUT) != 0
