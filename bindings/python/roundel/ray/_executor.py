"""`RayExecutor`, which checks its arguments and hands the work to a fixed or an elastic job."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import ray

from roundel import _placement
from roundel.ray._elastic import ElasticJob
from roundel.ray._fixed import FixedJob, Shape
from roundel.ray._logs import Logs
from roundel.ray._requests import Requests
from roundel.ray._settings import Limits, Settings
from roundel.ray._worker import Function, Setup

Callbacks = Sequence[Callable[[Any], object]]


class RayExecutor:
    """Runs functions on workers that Ray places and supervises, as the ranks of one job.

    Give `num_workers`, or `num_hosts`, or `min_workers` for an elastic job.

    Args:
        settings: What `create_settings` returns.
        num_workers: The number of workers, which Ray packs onto few nodes.
        num_hosts: The number of nodes, each with `num_workers_per_host` workers.
        num_workers_per_host: Only used with `num_hosts`.
        cpus_per_worker: The CPUs that Ray reserves for each worker.
        use_gpu: Whether Ray also reserves GPUs.
        gpus_per_worker: How many it reserves for each worker. The default is 1.
        use_current_placement_group: Uses the caller's placement group if it has one, as in a trial
            of Ray Tune. That group then decides the nodes. An elastic job ignores this.
        min_workers: Makes the job elastic, and lets it train with as few workers as this.
        max_workers: The most workers of an elastic job. The default is all that fit the cluster.
        reset_limit: An elastic job fails rather than change its workers more often than this.
        cooldown_range: The shortest and longest wait, in seconds, before a node on which a worker
            has failed gets a new one. By default it never does.
        elastic_timeout: How many seconds an elastic job waits for enough workers. None stands for
            the variable `HOROVOD_ELASTIC_TIMEOUT`, or 600.
        override_discovery: If false, `settings.discovery` chooses the nodes of an elastic job.
    """

    @classmethod
    def create_settings(
        cls,
        timeout_s: float = 30,
        ssh_identity_file: str | None = None,
        ssh_str: str | None = None,
        placement_group_timeout_s: float = 100,
        nics: str | Iterable[str] | None = None,
    ) -> Settings:
        """Returns the settings for a `RayExecutor`.

        Args:
            timeout_s: How many seconds `init` waits for the other ranks.
            ssh_identity_file: Has no effect, because Roundel needs no ssh on Ray.
            ssh_str: Has no effect.
            placement_group_timeout_s: How many seconds `start` waits for Ray to place the workers.
            nics: The only network interfaces to use. The default is the network that Ray uses.
        """
        _check_positive(timeout_s=timeout_s, placement_group_timeout_s=placement_group_timeout_s)
        return Settings(timeout_s, placement_group_timeout_s, _placement.interface_names(nics))

    def __init__(
        self,
        settings: Settings,
        num_workers: int | None = None,
        num_hosts: int | None = None,
        num_workers_per_host: int = 1,
        cpus_per_worker: float = 1,
        use_gpu: bool = False,
        gpus_per_worker: float | None = None,
        use_current_placement_group: bool = True,
        min_workers: int | None = None,
        max_workers: int | None = None,
        reset_limit: int | None = None,
        cooldown_range: Sequence[float] | None = None,
        elastic_timeout: float | None = 600,
        override_discovery: bool = True,
    ) -> None:
        if not isinstance(settings, Settings):
            raise TypeError(f"settings must come from create_settings(), not be {settings!r}")
        if [num_workers, num_hosts, min_workers].count(None) != 2:
            raise ValueError("give exactly one of num_workers, num_hosts and min_workers")
        counts = {"num_workers": num_workers, "num_hosts": num_hosts, "min_workers": min_workers}
        counts |= {"num_workers_per_host": num_workers_per_host, "max_workers": max_workers}
        for name, count in counts.items():
            if count is not None and (not isinstance(count, int) or count < 1):
                raise ValueError(f"{name} must be a whole number above 0, not {count!r}")
        if gpus_per_worker and not use_gpu:
            raise ValueError("gpus_per_worker needs use_gpu=True")
        gpus = 1 if gpus_per_worker is None else gpus_per_worker
        if use_gpu:
            _check_positive(gpus_per_worker=gpus)
        if not use_gpu or cpus_per_worker != 0:
            _check_positive(cpus_per_worker=cpus_per_worker)

        self.settings = settings
        self._resources = {"CPU": cpus_per_worker, "GPU": gpus if use_gpu else 0}
        self._uses_discovery = not override_discovery
        self._setup: Setup | None = None
        self._job: FixedJob | Limits
        if min_workers is not None:
            if elastic_timeout is None:
                elastic_timeout = float(os.getenv("HOROVOD_ELASTIC_TIMEOUT") or 600)
            cooldown = tuple(cooldown_range or ())
            self._job = Limits(min_workers, max_workers, reset_limit, cooldown, elastic_timeout)
        elif max_workers is not None:
            raise ValueError("max_workers needs min_workers, which makes the job elastic")
        elif num_hosts is not None:
            shape = Shape(
                num_hosts, num_workers_per_host, "STRICT_SPREAD", use_current_placement_group
            )
            self._job = FixedJob(settings, self._resources, shape)
        elif num_workers is not None:
            shape = Shape(num_workers, 1, "PACK", use_current_placement_group)
            self._job = FixedJob(settings, self._resources, shape)

    def start(
        self,
        executable_cls: type | None = None,
        executable_args: Sequence[Any] | None = None,
        executable_kwargs: Mapping[str, Any] | None = None,
        extra_env_vars: Mapping[str, object] | None = None,
    ) -> None:
        """Starts the workers. An elastic job starts them in each `run` or `execute` instead.

        Args:
            executable_cls: A class of which each worker makes one object, for `execute`.
            executable_args: The positional arguments of its constructor.
            executable_kwargs: The keyword arguments of its constructor.
            extra_env_vars: Environment variables for the workers, such as Roundel's settings.

        Raises:
            TimeoutError: Ray did not place the workers in time.
            RuntimeError: A worker failed. The message names its rank.
        """
        if isinstance(self._job, FixedJob) and self._job.workers:
            raise RuntimeError("the workers are running already; call shutdown() first")
        variables = {name: str(value) for name, value in (extra_env_vars or {}).items()}
        if not any(f"{each}_START_TIMEOUT" in variables for each in ("ROUNDEL", "HOROVOD")):
            variables["ROUNDEL_START_TIMEOUT"] = str(self.settings.timeout_s)
        self._setup = Setup(
            _placement.interface_variables(self.settings.interfaces) | variables,
            _bound(executable_cls or (lambda *_, **__: None), executable_args, executable_kwargs),
        )
        if isinstance(self._job, FixedJob):
            try:
                self._job.start(self._setup)
            except BaseException:
                self._job.kill()
                raise

    def execute(self, fn: Function, callbacks: Callbacks | None = None) -> list[Any]:
        """Calls `fn(executable)` on all workers, and returns the results in rank order.

        Args:
            fn: Takes the worker's object of `executable_cls`, or None.
            callbacks: The driver calls each with every value that a worker gives `ray_logger.log`.

        Raises:
            RuntimeError: The job failed. The message names the rank, and the exception's cause has
                its traceback. All workers have been stopped.
        """
        if isinstance(self._job, FixedJob):
            job = self._running_job("execute")
            with Logs(callbacks) as logs:
                return job.call(fn, logs)
        if self._setup is None:
            raise RuntimeError("call start() first")
        if self._uses_discovery and self.settings.discovery is None:
            raise ValueError("override_discovery=False needs an object in settings.discovery")
        discovery = self.settings.discovery if self._uses_discovery else None
        requests = Requests(self.settings, self._resources, self._job, discovery)
        with Logs(callbacks) as logs:
            return ElasticJob(self.settings, self._job, requests, logs).run(self._setup, fn)

    def run(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        callbacks: Callbacks | None = None,
    ) -> list[Any]:
        """Like `execute`, but calls `fn(*args, **kwargs)`."""
        call = _bound(fn, args, kwargs)
        return self.execute(lambda _: call(), callbacks)

    def run_remote(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """Starts `fn(*args, **kwargs)` on all workers, and returns their futures for `ray.get`.

        A worker whose call raises leaves the job, so the others get a `PeerError`. An elastic job
        does not have this method.
        """
        call = _bound(fn, args, kwargs)
        workers = self._running_job("run_remote").workers
        return [worker.call_or_leave.remote(lambda _: call()) for worker in workers]

    def execute_single(self, fn: Function) -> Any:
        """Returns `fn(executable)` from rank 0 alone. An elastic job does not have this method."""
        return ray.get(self._running_job("execute_single").workers[0].call.remote(fn))

    def shutdown(self) -> None:
        """Stops the workers, and gives their resources back to Ray. `start` may be called again."""
        self._setup = None
        if isinstance(self._job, FixedJob):
            self._job.shut_down()

    def _running_job(self, method: str) -> FixedJob:
        if not isinstance(self._job, FixedJob):
            raise NotImplementedError(f"an elastic job has no {method}; use run or execute")
        if not self._job.workers:
            raise RuntimeError("call start() first, and again after a failure or a shutdown")
        return self._job


def _bound(
    function: Callable[..., Any], args: Sequence[Any] | None, kwargs: Mapping[str, Any] | None
) -> Callable[[], Any]:
    return functools.partial(function, *(args or ()), **(kwargs or {}))


def _check_positive(**values: float) -> None:
    for name, value in values.items():
        if not value > 0:
            raise ValueError(f"{name} must be above 0, not {value!r}")
