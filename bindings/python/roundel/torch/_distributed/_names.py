"""The names by which the calls of a group pair."""

from collections import Counter
from collections.abc import Hashable


class Names:
    """Calls pair in order. Those with a name must count, since one in flight is refused."""

    def __init__(self, label: str) -> None:
        """If there is a `label`, it is in all names."""
        self._label = label
        self._calls: Counter[tuple[str, Hashable]] = Counter()

    def next(self, purpose: str, channel: Hashable = None) -> str | None:
        if not purpose and not self._label:
            return None
        self._calls[purpose, channel] += 1
        return self._latest(purpose, channel)

    def take_back(self, name: str | None, purpose: str, channel: Hashable = None) -> None:
        """For a call in a deadlock, which the ranks that it waited for have not counted."""
        if name == self._latest(purpose, channel):
            self._calls[purpose, channel] -= 1

    def _latest(self, purpose: str, channel: Hashable) -> str:
        call = f"call {self._calls[purpose, channel]}"
        return ", ".join(filter(None, (self._label, purpose, call)))
