"""The output formats and the failures of a host discovery script."""

import pytest

from elastic_jobs import A, B, C, ElasticJob
from jobs import run, state_of, wait_until


@pytest.mark.long
def test_a_script_that_misbehaves_is_reported_once_and_changes_nothing():
    with ElasticJob("-np 2 --min-np 1 --start-timeout 3", [A, B]) as job:
        members = job.wait_for_members(2)
        job.write("good", f"echo {A}; echo {B}")
        faults = {
            f"echo {A}; echo no token >&2; exit 3": "it exited with status 3, saying: no token",
            "echo; echo ' '": "it printed no host",
            f"echo {A}; echo '<html>'": 'its output, line 2: "<html>" is not a host',
            "yes": "it printed more than 4 MiB",
            f"cd {job.folder}; mv good script; sleep 999& echo $! >pid; wait": "it did not finish",
        }
        for script, words in faults.items():
            job.write("script", script)
            job.wait_for_line(f"the discovery script failed, so its last list stands: {words}")
        wait_until(lambda: not state_of(int((job.folder / "pid").read_text())))
        job.wait_for_line("the discovery script works again")
        assert job.wait_for_members(2) == members
        job.finish()
        assert len(job.lines) == 1 + len(faults) + 1


def test_a_script_is_read_like_a_hostfile(tmp_path):
    script = tmp_path / "find hosts"
    script.write_text(rf"printf '\357\273\277# all\r\n\r\n{A}\r\n {B}:1 \r\n{C}\tslots=3'")
    script.chmod(0o755)
    flags = ["-np", 6, "--slots-per-host", 2, "--host-discovery-script", script]
    done = run("roundelrun", *flags, "printenv", "ROUNDEL_HOSTNAME")
    assert sorted(line.split(":")[1] for line in done.stdout.splitlines()) == [A, A, B, C, C, C]


def test_a_host_that_is_printed_twice_counts_once():
    script = f"echo {A}:1; echo {B}; echo {A}:2; echo {B}; echo {A}:1"
    flags = ["-np", 3, "--host-discovery-script", script]
    done = run("roundelrun", *flags, "printenv", "ROUNDEL_HOSTNAME")
    assert sorted(line.split(":")[1] for line in done.stdout.splitlines()) == [A, A, B]


def test_a_host_without_slots_gets_no_worker():
    flags = ["-np", 1, "--slots-per-host", 2, "--host-discovery-script", f"echo {A}:0; echo {B}"]
    done = run("roundelrun", *flags, "printenv", "ROUNDEL_HOSTNAME")
    assert [line.split(":")[1] for line in done.stdout.splitlines()] == [B, B]


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("/no/such/script", "the discovery script failed: it exited with status 127, saying:"),
        ("/dev/null", 'the discovery script failed: cannot run "/dev/null": Permission denied'),
        ("echo a:many", "the discovery script failed: its output, line 1: the slots must be"),
        (f"echo {A}", "needs 2 slots to start, but the hosts have 1, and no more came within"),
        ("true", "needs 2 slots to start, but the hosts have 0, and no more came within"),
    ],
)
def test_a_job_that_never_gets_its_hosts_says_why(script, words):
    flags = ["-np", 2, "--elastic-timeout", 0.2, "--host-discovery-script", script]
    done = run("roundelrun", *flags, "true", check=False)
    assert done.returncode == 1
    assert words in done.stderr.splitlines()[-1]
