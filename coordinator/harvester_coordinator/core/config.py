"""Defines the settings that the coordinator's core needs."""

from typing import NamedTuple

from harvester_coordinator.scheduling.config import SchedulingConfig


class CoreConfig(NamedTuple):
    """The coordinator's settings that its core needs."""

    lost_after_s: float
    keep_for_s: float
    restart_limit_s: float
    quota_bytes: int
    scheduling: SchedulingConfig
    epoch: int = 0
    """This is the epoch of the lease under which the coordinator leads, or 0 if it needs no lease."""
