"""What a program tells an executor about its job."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from roundel import _placement
from roundel.ray._discovery import Discovery


@dataclass
class Settings:
    """Horovod's programs assign to these before `start`."""

    timeout_s: float
    placement_group_timeout_s: float
    nics: str | Iterable[str] | None
    discovery: Discovery | None = None

    @property
    def interfaces(self) -> tuple[str, ...]:
        return _placement.interface_names(self.nics)


@dataclass(frozen=True)
class Limits:
    """Those of an elastic job."""

    min_workers: int
    max_workers: int | None
    reset_limit: int | None
    cooldown_range: tuple[float, ...]
    timeout: float

    def __post_init__(self) -> None:
        if self.max_workers is not None and self.max_workers < self.min_workers:
            raise ValueError(f"max_workers is {self.max_workers}, which is less than min_workers")
        resets = self.reset_limit
        if resets is not None and (not isinstance(resets, int) or resets < 0):
            raise ValueError(f"reset_limit must be a whole number, 0 or more, not {resets!r}")
        if not self.timeout >= 0:
            raise ValueError(f"elastic_timeout must be 0 or more, not {self.timeout!r}")
        times = self.cooldown_range
        if times and not (len(times) == 2 and 0 < times[0] <= times[1]):
            raise ValueError(f"cooldown_range must be two rising numbers of seconds, not {times!r}")

    def flags(self) -> list[str]:
        flags = [f"--{name}={self.min_workers}" for name in ("num-proc", "min-np")]
        flags.append(f"--elastic-timeout={self.timeout}")
        if self.reset_limit is not None:
            flags.append(f"--reset-limit={self.reset_limit}")
        if self.cooldown_range:
            flags += ["--blacklist-cooldown-range", *map(str, self.cooldown_range)]
        return flags
