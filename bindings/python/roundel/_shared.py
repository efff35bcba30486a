"""The public names that `roundel.numpy` and `roundel.torch` share, beside the collectives."""

from roundel._basics import *  # noqa: F403
from roundel._objects import allgather_object as allgather_object
from roundel._objects import broadcast_object as broadcast_object
from roundel._objects import broadcast_seed as broadcast_seed
from roundel._objects import weighted_mean as weighted_mean
from roundel._waiting import barrier as barrier
from roundel._waiting import poll as poll
from roundel._waiting import synchronize as synchronize
