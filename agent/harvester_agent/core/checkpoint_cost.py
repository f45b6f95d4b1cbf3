"""Estimates what saving an attempt costs, and from that how often it is saved and how it moves."""

import math

from msgspec import Struct

from harvester.model import MigrationMode
from harvester_agent.core.events import CheckpointStats

_LINK_BYTES_PER_S = 100e6
"""This is the speed of gigabit Ethernet."""
_SHARE_OF_RUN_TIME = 0.008
_INTERVAL_S_MIN = 60.0
_WORTH_PRECOPY_BYTES = 64 << 20
_SHARE_BEFORE_OWNER = 0.05
"""While the owner is expected, saving may take this share of a job's time."""


class CheckpointCostModel(Struct):
    size_bytes: int = 0
    cost_s: float = 0.0
    """Making and sending the last checkpoint took this long."""
    took_s: float = 0.0
    """Making the last checkpoint took this long."""
    change_bytes_per_s: float | None = None
    """The job changed at least this fast between its last two checkpoints.

    A byte that changes twice counts once.
    """
    earlier_change_bytes_per_s: float = 0.0

    def note(self, stats: CheckpointStats, since_last_s: float, took_s: float) -> None:
        self.size_bytes = stats.size_bytes
        self.took_s = took_s
        self.cost_s = took_s + stats.new_bytes / _LINK_BYTES_PER_S
        if not stats.is_first:
            self.earlier_change_bytes_per_s = self.change_bytes_per_s or 0.0
            self.change_bytes_per_s = stats.new_bytes / max(since_last_s, 0.01)

    def interval_s(self, loss_every_s: float) -> float:
        """Returns Young's optimal interval, which weighs saving against the work at risk, within a budget."""
        best_s = math.sqrt(2 * self.cost_s * loss_every_s)
        return max(_INTERVAL_S_MIN, best_s, self.cost_s / _SHARE_OF_RUN_TIME)

    @property
    def interval_before_owner_s(self) -> float:
        """Returns the shortest time between checkpoints while the owner is expected."""
        return max(_INTERVAL_S_MIN, self.took_s / _SHARE_BEFORE_OWNER)

    @property
    def is_worth_preparing(self) -> bool:
        """A job that rewrites half of its memory between two checkpoints gains too little from them.

        One burst, such as loading its data, does not count.
        """
        lasting_bytes_per_s = min(self.change_bytes_per_s or 0.0, self.earlier_change_bytes_per_s)
        return lasting_bytes_per_s * _INTERVAL_S_MIN <= self.size_bytes / 2

    def way_at_leisure(self, memory_bytes: int) -> MigrationMode:
        """Chooses how to move with no owner here.

        A small job, or one that changes as fast as it is sent, goes by disk.
        """
        is_large = max(self.size_bytes, memory_bytes) >= _WORTH_PRECOPY_BYTES
        return (
            MigrationMode.PRECOPY
            if is_large and (self.change_bytes_per_s or 0) < _LINK_BYTES_PER_S / 2
            else MigrationMode.DISK
        )

    def way_beside_owner(self, unsaved_s: float, bytes_per_s: float, within_s: float) -> MigrationMode:
        """Chooses how to move while the owner is here.

        Pre-copy is allowed only if its rounds are known to be short.
        """
        if self.change_bytes_per_s is None or self.size_bytes < _WORTH_PRECOPY_BYTES:
            return MigrationMode.DISK
        backlog_bytes = min(self.size_bytes, self.change_bytes_per_s * unsaved_s)
        is_quick = self.change_bytes_per_s < bytes_per_s / 2 and backlog_bytes < bytes_per_s * within_s / 2
        return MigrationMode.PRECOPY if is_quick else MigrationMode.DISK
