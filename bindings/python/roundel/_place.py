"""Elastic states that Roundel 0.2.0 pickled refer to `rank` under this module's name."""

from roundel._info import *  # noqa: F403
