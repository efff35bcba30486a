"""The exceptions that Roundel raises."""

from __future__ import annotations

from collections.abc import Iterable

__all__ = [
    "AbortedError",
    "CollectiveTimeoutError",
    "DeadlockError",
    "HorovodInternalError",
    "HorovodVersionMismatchError",
    "HostsUpdatedInterrupt",
    "MismatchError",
    "NotFiniteError",
    "PeerError",
]


class HorovodInternalError(RuntimeError):
    """The base class of failed operations. It has Horovod's name so that programs catch it."""

    def __init__(self, *args: object, name: str | None = None, ranks: Iterable[int] = ()) -> None:
        super().__init__(*args)
        self.name = name
        """The operation's name or the store's key, if there is one."""
        self.ranks = list(ranks)
        """The ranks at fault."""


class MismatchError(HorovodInternalError):
    """The ranks passed incompatible arguments to one operation. Later operations still work."""


class DeadlockError(HorovodInternalError):
    """Blocked ranks were waiting for each other. Later operations still work."""


class CollectiveTimeoutError(HorovodInternalError):
    """Some ranks did not call in time. They get the same error when they do call."""


class AbortedError(HorovodInternalError):
    """A rank called `abort`. Collectives fail until all ranks have called `reset`."""


class PeerError(HorovodInternalError):
    """Another rank died, stopped responding or left the job."""


class NotFiniteError(HorovodInternalError):
    """A reduced gradient is NaN or infinite. Only raised with `ROUNDEL_FINITE_CHECK=raise`."""


class HostsUpdatedInterrupt(RuntimeError):  # noqa: N818 - Horovod's name.
    """An elastic job is about to add or remove workers. `skip_sync` is true if it adds none."""

    def __init__(self, skip_sync: bool) -> None:
        super().__init__(skip_sync)
        self.skip_sync = skip_sync


class HorovodVersionMismatchError(ImportError):
    """Never raised. It exists because Horovod programs import and catch it."""

    def __init__(self, name: str, version: str, installed_version: str) -> None:
        super().__init__(f"{name} is version {version}, not {installed_version}", name=name)
        self.version = version
        self.installed_version = installed_version
