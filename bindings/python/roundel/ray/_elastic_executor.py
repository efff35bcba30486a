"""`ElasticRayExecutor`, Horovod's older interface to an elastic `RayExecutor`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from roundel.ray._executor import Callbacks, RayExecutor
from roundel.ray._settings import Settings


@dataclass
class ElasticSettings(Settings):
    min_num_proc: int = 1
    max_num_proc: int | None = None
    reset_limit: int | None = None
    elastic_timeout: float | None = None
    cooldown_range: Sequence[float] | None = None


class ElasticRayExecutor:
    """The same as a `RayExecutor` with `min_workers`, which new programs should use.

    Args:
        settings: What this class's `create_settings` returns.
        use_gpu: Whether Ray also reserves GPUs.
        cpus_per_slot: The CPUs that Ray reserves for each worker.
        gpus_per_slot: How many GPUs it reserves for each. The default is 1.
        env_vars: Environment variables for the workers.
        override_discovery: If false, `settings.discovery` chooses the nodes.
    """

    @staticmethod
    def create_settings(
        min_num_proc: int = 1,
        max_num_proc: int | None = None,
        reset_limit: int | None = None,
        elastic_timeout: float | None = 600,
        timeout_s: float = 30,
        ssh_identity_file: str | None = None,
        nics: str | Iterable[str] | None = None,
        min_np: int | None = None,
        max_np: int | None = None,
        *,
        cooldown_range: Sequence[float] | None = None,
        ssh_port: int | None = None,
        verbose: int = 0,
    ) -> ElasticSettings:
        """Returns the settings. `RayExecutor` and its `create_settings` explain the arguments.

        `min_num_proc` and `min_np` stand for `min_workers`, and `max_num_proc` and `max_np` for
        `max_workers`. `verbose` and the arguments for ssh have no effect.
        """
        return ElasticSettings(
            **vars(RayExecutor.create_settings(timeout_s, nics=nics)),
            min_num_proc=min_num_proc if min_np is None else min_np,
            max_num_proc=max_num_proc if max_np is None else max_np,
            reset_limit=reset_limit,
            elastic_timeout=elastic_timeout,
            cooldown_range=cooldown_range,
        )

    def __init__(
        self,
        settings: ElasticSettings,
        use_gpu: bool = False,
        cpus_per_slot: float = 1,
        gpus_per_slot: float | None = None,
        env_vars: Mapping[str, object] | None = None,
        override_discovery: bool = True,
    ) -> None:
        if not isinstance(settings, ElasticSettings):
            raise TypeError("settings must come from ElasticRayExecutor.create_settings()")
        self.settings, self.env_vars = settings, dict(env_vars or {})
        self._executor = RayExecutor(
            settings,
            cpus_per_worker=cpus_per_slot,
            use_gpu=use_gpu,
            gpus_per_worker=gpus_per_slot or None,
            min_workers=settings.min_num_proc,
            max_workers=settings.max_num_proc,
            reset_limit=settings.reset_limit,
            cooldown_range=settings.cooldown_range,
            elastic_timeout=settings.elastic_timeout,
            override_discovery=override_discovery,
        )

    def start(self) -> None:
        """Prepares the job. Its workers start in `run`."""
        self._executor.start(extra_env_vars=self.env_vars)

    def run(self, worker_fn: Callable[[], Any], callbacks: Callbacks | None = None) -> list[Any]:
        """Calls `worker_fn()` on all workers, and returns the results of those that finish."""
        return self._executor.run(worker_fn, callbacks=callbacks)
