"""Runs the doctor's jobs and prints its report.

The arguments come from roundelrun: the ranks' Python, a line `SLOTS HOST` for each host, and the
command that starts a job, to which this adds the hosts.
"""

from __future__ import annotations

import json
import pickle
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from roundel._compat import zip_strict
from roundel._doctor import findings, text
from roundel._doctor.findings import Finding
from roundel._doctor.host import Host, examine_host
from roundel._doctor.links import measure_links

Result = TypeVar("Result")

_HOSTS_AT_ONCE = 16
_JOB_SECONDS = 60
_MPI_LINES = 12
_SECONDS_PER_HOST = 10
_HOST_REMEDY = "Repair that host, or leave it out."
_NETWORK_REMEDY = (
    "Let the hosts reach each other on all TCP ports, or choose a network with "
    "--network-interfaces."
)


class _JobError(Exception):
    pass


@dataclass
class _Jobs:
    python: str
    launcher: Sequence[str]

    def run(self, task: Callable[[], Result], destinations: Sequence[str]) -> tuple[Result, str]:
        """Runs a rank for each destination. Returns rank 0's result, and the job's transports."""
        with tempfile.TemporaryDirectory(prefix="roundel-") as name:
            folder = Path(name)
            (folder / "hosts").write_text("\n".join(destinations))
            # No folders for sys.path, so that each host's own installation is examined.
            (folder / "task").write_bytes(pickle.dumps([]) + pickle.dumps((task, (), {})))
            flags = [
                f"--num-proc={len(destinations)}",
                f"--hostfile={folder}/hosts",
                f"--timeout={_JOB_SECONDS + _SECONDS_PER_HOST * len(destinations)}",
                f"--task-folder={folder}",
            ]
            command = [*self.launcher, *flags, self.python, "-m", "roundel._task"]
            done = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
            )
            if not (folder / "summary.json").exists():
                raise _JobError(done.stderr.strip().removeprefix("roundelrun: "))
            summary = json.loads((folder / "summary.json").read_text())
            if done.returncode != 0:
                raise _JobError(_with_mpi_output(summary["first_cause"], done.stderr))
            return pickle.loads((folder / "result.0").read_bytes()), summary["planes"]


def _with_mpi_output(cause: str, output: str) -> str:
    """Open MPI may end a rank that has said nothing, and give the reason through mpirun."""
    lines = re.findall(r"<mpi>:(.*\w.*)", output)[:_MPI_LINES]
    if not lines or "last line on stderr" in cause:
        return cause
    return "\n  ".join([f"{cause}, and Open MPI said:", *lines])


def _name_of(destination: str) -> str:
    return destination.rpartition("@")[2]


def _examine_hosts(jobs: _Jobs, destinations: Sequence[str]) -> dict[str, Host | Finding]:
    """Each host gets a job of its own, so that a broken one does not hide the others."""

    def examine(destination: str) -> Host | Finding:
        try:
            return jobs.run(examine_host, [destination])[0]
        except _JobError as error:
            return findings.of_failed_job(str(error), _HOST_REMEDY)

    with ThreadPoolExecutor(_HOSTS_AT_ONCE) as pool:
        return dict(zip_strict(destinations, pool.map(examine, destinations)))


def _print_hosts(hosts: Mapping[str, Host]) -> None:
    names = defaultdict(list)
    for name, host in hosts.items():
        names[text.describe_host(host)].append(name)
    for description, alike in names.items():
        print(f"{', '.join(alike)}\n{description}\n", flush=True)


def _examine_links(jobs: _Jobs, destinations: list[str], hosts: dict[str, Host]) -> list[Finding]:
    # On a single host, two ranks test the transport within it.
    copies, remedy = (2, _HOST_REMEDY) if len(hosts) == 1 else (1, _NETWORK_REMEDY)
    try:
        links, transports = jobs.run(measure_links, destinations * copies)
    except _JobError as error:
        return [findings.of_failed_job(f"an allreduce failed: {error}", remedy)]
    print(f"Allreduce through {transports}")
    print(*map(text.describe_link, links), "", sep="\n")
    return list(findings.of_links(links, hosts)) if len(set(links[0].hosts)) > 1 else []


def _print_findings(found: Sequence[Finding]) -> None:
    for each in sorted(found, key=lambda each: not each.is_fatal):
        what = each.what.replace("\n", "\n  ")
        print(f"{'Problem' if each.is_fatal else 'Warning'}: {what}\n  {each.remedy}")
    fatal = sum(each.is_fatal for each in found)
    totals = f"{text.count(fatal, 'problem')} and {text.count(len(found) - fatal, 'warning')}"
    print(f"\nFound {totals}." if found else "Found nothing wrong.")


def main(python: str, host_lines: str, *launcher: str) -> int:
    jobs = _Jobs(python, launcher)
    slots = {line.split()[1]: int(line.split()[0]) for line in host_lines.splitlines()}
    results = _examine_hosts(jobs, list(slots))
    working = {each: result for each, result in results.items() if isinstance(result, Host)}
    hosts = {_name_of(destination): host for destination, host in working.items()}
    _print_hosts(hosts)

    found = [result for result in results.values() if isinstance(result, Finding)]
    found += findings.of_hosts(hosts, {_name_of(each): count for each, count in slots.items()})
    if hosts:
        found += _examine_links(jobs, list(working), hosts)
    _print_findings(found)
    return int(any(each.is_fatal for each in found))


if __name__ == "__main__":
    try:
        sys.exit(main(*sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
