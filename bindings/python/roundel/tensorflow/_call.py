"""The arguments that all collectives share."""

from __future__ import annotations

from typing import Any, NamedTuple

import tensorflow as tf

from roundel._arguments import checked_name

_NO_TIMEOUT = -1.0


class Call(NamedTuple):
    """How the ranks match one collective, and how long it may take."""

    process_set_id: int
    name: str | None = None
    ignore_name_scope: bool = False
    timeout: float | None = None
    label: str | None = None  # Used without a name. Graphs add the scope, so it may repeat.

    @property
    def key(self) -> str:
        """The name under which the ranks match the call, or an empty string."""
        name = checked_name(self.name)
        return name.rpartition("/")[2] if self.ignore_name_scope else name

    @property
    def seconds(self) -> Any:
        """The timeout, as the runtime takes it."""
        if self.timeout is None:
            return _NO_TIMEOUT
        if tf.is_tensor(self.timeout):
            return tf.cast(self.timeout, tf.float64)
        if not self.timeout >= 0:
            raise ValueError(
                f"timeout is {self.timeout}; it must be a number of seconds, 0 or more"
            )
        return float(self.timeout)
