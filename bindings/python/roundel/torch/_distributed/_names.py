"""Operation names, by which a group's calls are matched across ranks."""

from collections import Counter
from collections.abc import Hashable


class OperationNames:
    """Numbers named calls, because the runtime rejects a name that is still in flight.

    Calls without a label stay unnamed, and the runtime matches them by their order.
    """

    def __init__(self, group_label: str) -> None:
        self._group_label = group_label
        self._calls: Counter[tuple[str, Hashable]] = Counter()

    def next(self, label: str, channel: Hashable = None) -> str | None:
        if not label and not self._group_label:
            return None
        self._calls[label, channel] += 1
        return self._latest(label, channel)

    def release(self, name: str | None, label: str, channel: Hashable = None) -> None:
        """Takes back a deadlocked call's number, because the other ranks never made that call."""
        if name == self._latest(label, channel):
            self._calls[label, channel] -= 1

    def _latest(self, label: str, channel: Hashable) -> str:
        call = f"call {self._calls[label, channel]}"
        return ", ".join(filter(None, (self._group_label, label, call)))
