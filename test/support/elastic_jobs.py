"""Starts an elastic job on hosts that a test can change, and tracks the job through its output."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from jobs import HANG_TIMEOUT, environment, wait_until

COUNTER = Path(__file__).with_name("elastic_counter.py")
A, B, C, D = (f"127.0.0.{number}" for number in (2, 3, 4, 5))


class ElasticJob:
    """A running elastic job, controlled through a folder as `elastic_counter.py` describes.

    If `hosts` is given, the job finds them through a discovery script.
    """

    def __init__(self, flags, hosts=None, program=(COUNTER,), cluster=None, **variables):
        self._temporary = tempfile.TemporaryDirectory()
        self.folder = Path(self._temporary.name)
        self._cluster = cluster
        self._slack = int("--respawn" in flags)  # A commit's copy may not have arrived.
        command = [*(cluster.roundelrun() if cluster else ["roundelrun"]), *flags.split()]
        if hosts is not None:
            self.set_hosts(*hosts)
            command += ["--host-discovery-script", f". {self.folder}/script"]
        with (self.folder / "log").open("w") as log:
            self.launcher = subprocess.Popen(
                [*command, sys.executable, *program],
                env=environment(CONTROL_FOLDER=self.folder, OMP_NUM_THREADS=1, **variables),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        self.launcher.terminate()
        self.launcher.wait(HANG_TIMEOUT)
        if kind is not None:
            print(re.sub(r'.*"event": "commit".*\n', "", self.output))
        self._temporary.cleanup()

    def write(self, name, text=""):
        (self.folder / "draft").write_text(text)
        (self.folder / "draft").replace(self.folder / name)

    def set_hosts(self, *hosts):
        self.write("script", "".join(f"echo {host}\n" for host in hosts))

    def set_hook(self, member, point, action=signal.SIGKILL):
        """When the worker next reaches `point`, it raises the signal or runs the code `action`."""
        code = action if isinstance(action, str) else f"os.kill(os.getpid(), {action})"
        self.write(f"{point}.{member['worker']}", code)

    def signal(self, member, number):
        if self._cluster:
            self._cluster.shell(member["host"], f"kill -{number} {member['pid']}")
        else:
            os.kill(member["pid"], number)

    @property
    def output(self):
        return (self.folder / "log").read_text()

    @property
    def lines(self):
        """The lines that the launcher itself has printed."""
        return re.findall(r"^roundelrun: (.*)\n", self.output, re.MULTILINE)

    def events(self, kind):
        found = re.findall(rf'<stdout>:(\{{"event": "{kind}".*)\n', self.output)
        return [json.loads(each) for each in found]

    def wait_for(self, condition):
        def is_met():
            has_ended = self.launcher.poll() is not None
            met = condition()
            assert met or not has_ended, "the job has ended"
            return met

        wait_until(is_met)

    def wait_for_line(self, words):
        self.wait_for(lambda: any(words in line for line in self.lines))

    def wait_for_members(self, size, after=None):
        """Waits for a commit in an epoch of `size` ranks that is later than the epoch of `after`.

        Returns the members' start events, by rank.
        """
        members = []

        def is_training():
            starts = self.events("start")
            epoch = max((each["epoch"] for each in starts), default=0)
            members[:] = [each for each in starts if each["epoch"] == epoch]
            return (
                epoch > (after[0]["epoch"] if after else 0)
                and len(members) == size == members[0]["size"]
                and any(each["epoch"] == epoch for each in self.events("commit"))
            )

        self.wait_for(is_training)
        return sorted(members, key=lambda each: each["rank"])

    def wait_for_end(self):
        return self.launcher.wait(HANG_TIMEOUT)

    def finish(self):
        """Makes the program return, and checks that no commit was lost and replicas were equal."""
        self.write("finish")
        assert self.wait_for_end() == 0
        commits, starts = self.events("commit"), self.events("start")
        for start in starts:
            earlier = [each["step"] for each in commits if each["epoch"] < start["epoch"]]
            assert start["step"] >= max(earlier, default=0) - self._slack, (
                f"a commit was lost before {start}"
            )
            peers = [each for each in starts if each["epoch"] == start["epoch"]]
            assert all(each["digest"] == start["digest"] for each in peers), peers
        assert self.events("end")
