"""`roundel.run`, which starts a job for a Python function through roundelrun."""

from __future__ import annotations

import importlib.metadata
import json
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle

Result = TypeVar("Result")
_USAGE_ERROR = 2


def run(
    func: Callable[..., Result],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int = 1,
    min_num_proc: int | None = None,
    max_num_proc: int | None = None,
    slots: int | None = None,
    reset_limit: int | None = None,
    cooldown_range: Sequence[float] | None = None,
    hosts: str | None = None,
    hostfile: str | os.PathLike[str] | None = None,
    host_discovery_script: str | None = None,
    start_timeout: float | None = None,
    ssh_port: int | None = None,
    ssh_identity_file: str | os.PathLike[str] | None = None,
    disable_cache: bool | None = None,
    output_filename: str | os.PathLike[str] | None = None,
    verbose: bool | None = None,
    use_gloo: bool | None = None,
    use_mpi: bool | None = None,
    mpi_args: str | None = None,
    network_interface: str | None = None,
    network_interfaces: str | Sequence[str] | None = None,
    executable: str | None = None,
    np: int | None = None,
    min_np: int | None = None,
    max_np: int | None = None,
    *,
    timeout: float | None = None,
    elastic_timeout: float | None = None,
    respawn: int | None = None,
    spares: int | None = None,
) -> list[Result]:
    """Starts a job that calls `func(*args, **kwargs)` on every rank, and waits for the results.

    The function, its arguments and its results are pickled with cloudpickle and sent through ssh,
    so the hosts need no shared file system. Options that are None keep roundelrun's defaults.

    Args:
        func: The function to run. It should call `init`.
        args: Its positional arguments.
        kwargs: Its keyword arguments.
        num_proc: The number of ranks to start.
        min_num_proc: Makes the job elastic, and lets it train with as few workers as this.
        max_num_proc: The most workers that an elastic job takes.
        slots: The slots of a host for which the discovery script gives no number.
        reset_limit: An elastic job fails rather than change its workers more often than this.
        cooldown_range: The shortest and longest wait, in seconds, before retrying a failed host.
        hosts: The hosts and their slots, as in `"node1:4,node2:4"`. The default is this host.
        hostfile: A file with lines such as `node1 slots=4`, instead of `hosts`.
        host_discovery_script: Makes the job elastic: a command that prints `HOST[:SLOTS]` lines.
        start_timeout: How many seconds to wait for the hosts, and for the ranks in `init`.
        ssh_port: The port of the hosts' ssh servers.
        ssh_identity_file: The private key for ssh.
        disable_cache: Has no effect.
        output_filename: A folder that gets each rank's output and the job's summary.
        verbose: Whether the launcher reports what it does.
        use_gloo: Whether to use Roundel's TCP transport between hosts.
        use_mpi: Whether to use Open MPI between hosts.
        mpi_args: More arguments for mpirun.
        network_interface: Deprecated name of `network_interfaces`.
        network_interfaces: The only network interfaces to use.
        executable: The Python interpreter of the ranks. The default is `sys.executable`.
        np: Deprecated name of `num_proc`.
        min_np: Deprecated name of `min_num_proc`.
        max_np: Deprecated name of `max_num_proc`.
        timeout: Ends the job after this many seconds.
        elastic_timeout: How many seconds an elastic job waits for enough workers.
        respawn: Makes the job elastic, and replaces this many lost workers with the same ranks.
        spares: How many replacements are started before they are needed.

    Returns:
        The results in rank order. An elastic job returns those of the first `min_num_proc` ranks
            of its last epoch.

    Raises:
        ValueError: An option is invalid.
        RuntimeError: The job failed. The message has the first cause and that rank's traceback.
    """
    if any(value is not None for value in (np, min_np, max_np, network_interface)):
        message = (
            "np, min_np, max_np and network_interface are now num_proc, min_num_proc, "
            "max_num_proc and network_interfaces"
        )
        warnings.warn(message, DeprecationWarning, stacklevel=2)
    size = num_proc if np is None else np
    min_size = min_num_proc if min_np is None else min_np
    if cooldown_range is not None and len(cooldown_range) != 2:
        raise ValueError(f"cooldown_range must be two numbers of seconds, not {cooldown_range!r}")
    interfaces = network_interfaces or network_interface or ""

    toggles = {"gloo": use_gloo, "mpi": use_mpi, "verbose": verbose, "disable-cache": disable_cache}
    values = {
        "num-proc": size,
        "min-np": min_size,
        "max-np": max_num_proc if max_np is None else max_np,
        "host-discovery-script": host_discovery_script,
        "slots-per-host": slots,
        "reset-limit": reset_limit,
        "elastic-timeout": elastic_timeout,
        "respawn": respawn,
        "spares": spares,
        "hosts": hosts,
        "hostfile": hostfile,
        "start-timeout": start_timeout,
        "ssh-port": ssh_port,
        "ssh-identity-file": ssh_identity_file,
        "output-filename": output_filename,
        "mpi-args": mpi_args,
        "network-interfaces": (interfaces if isinstance(interfaces, str) else ",".join(interfaces))
        or None,
        "timeout": timeout,
    }
    command = [
        find_launcher(),
        *(f"--{flag}" for flag, on in toggles.items() if on),
        *(f"--{flag}={value}" for flag, value in values.items() if value is not None),
        *(["--blacklist-cooldown-range", *map(str, cooldown_range)] if cooldown_range else []),
    ]
    _check_options(command)

    with tempfile.TemporaryDirectory(prefix="roundel-") as name:
        folder = Path(name)
        task = cloudpickle.dumps((func, tuple(args), dict(kwargs or {})))
        (folder / "task").write_bytes(pickle.dumps(sys.path) + task)
        command += [f"--task-folder={folder}", executable or sys.executable, "-m", "roundel._task"]
        return _read_results(folder, _run_launcher(command), min_size or size)


def find_launcher() -> str:
    """Returns the path of this package's roundelrun, even if that is not in PATH."""
    for file in importlib.metadata.files("roundel") or ():
        if file.name == "roundelrun" and Path(file.locate()).exists():
            return str(Path(file.locate()).resolve())
    return shutil.which("roundelrun") or "roundelrun"


def _check_options(command: list[str]) -> None:
    trial = subprocess.run([*command, "--dry-run"], capture_output=True, text=True, check=False)
    if trial.returncode == _USAGE_ERROR:
        raise ValueError(trial.stderr.splitlines()[0].removeprefix("roundelrun: "))


def _run_launcher(command: list[str]) -> int:
    with subprocess.Popen(command) as launcher:
        try:
            return launcher.wait()
        except BaseException:
            # Harmless after Ctrl-C at a terminal, when the launcher is already stopping.
            launcher.terminate()
            launcher.wait()
            raise


def _read_results(folder: Path, status: int, count: int) -> list[Any]:
    if not (folder / "summary.json").exists():
        raise RuntimeError(f"roundelrun ended with status {status}; its output says why")
    summary = json.loads((folder / "summary.json").read_text())
    if status != 0:
        report = folder / f"result.{summary['failed_rank']}"
        text = report.read_text(errors="replace") if report.exists() else ""
        trace = f"\n\n{text.rstrip()}" if "Traceback (most recent call last)" in text else ""
        raise RuntimeError(f"{summary['first_cause']}{trace}")

    results = []
    for rank, worker in enumerate(summary["members"][:count]):
        try:
            results.append(pickle.loads((folder / f"result.{worker}").read_bytes()))
        except (FileNotFoundError, EOFError, pickle.UnpicklingError) as error:
            raise RuntimeError(f"rank {rank} exited without returning a result") from error
    return results
