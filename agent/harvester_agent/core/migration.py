"""Follows one attempt's move.

A round of pre-copy is a checkpoint that the destination fetches while the job runs.

Either way it ends with a checkpoint for which the job stands still, and the home then hands the job over.
"""

import math

from msgspec import Struct, field

from harvester.model import MigrationMode, MigrationStats
from harvester_agent.core.events import CheckpointStats

_ROUNDS_MAX = 8
_SMALL_BYTES = 4 << 20
_SMALL_SHARE = 0.02
_SHRINKING = 0.7
_HOPELESS_SHARE = 0.5


class Migration(Struct):
    wants_destination: bool
    """The move needs an attempt to be prepared on another machine."""
    is_copying: bool
    way: MigrationMode = MigrationMode.DISK
    """This becomes pre-copy once a round has arrived, unless the rounds prove useless."""
    rounds: list[CheckpointStats] = field(default_factory=list)
    sent_bytes: int = 0
    still_since: float = math.inf
    _awaited: int = 0
    _arrived: int = -1

    @classmethod
    def by(cls, way: MigrationMode) -> "Migration":
        return cls(wants_destination=way is MigrationMode.PRECOPY, is_copying=way is MigrationMode.PRECOPY)

    @property
    def is_between_rounds(self) -> bool:
        return self._arrived >= self._awaited

    def note_round(self, number: int, stats: CheckpointStats) -> None:
        if self.is_copying:
            self.rounds.append(stats)
            self._awaited = number

    def note_destination(self, arrived: int | None) -> None:
        """Notes the number of the checkpoint that the destination has, or with None that there is no
        destination.
        """
        if arrived is None:
            self.wants_destination = False
            self.is_copying = False
            self.way = MigrationMode.DISK
            return
        self._arrived = arrived
        if self.is_copying and self.rounds and self.is_between_rounds:
            self.way = MigrationMode.PRECOPY
            self._review()

    def stop_copying(self) -> None:
        self.is_copying = False

    def migration_stats(self, now: float) -> MigrationStats:
        return MigrationStats(self.way, len(self.rounds), self.sent_bytes, max(0.0, now - self.still_since))

    def _review(self) -> None:
        """Stops copying once more rounds would gain little.

        The first round says nothing, since it may be unusually small.
        """
        *earlier, last = self.rounds
        if not earlier:
            return
        is_small = last.new_bytes <= max(_SMALL_BYTES, _SMALL_SHARE * last.size_bytes)
        has_stalled = len(earlier) > 1 and last.new_bytes > _SHRINKING * earlier[-1].new_bytes
        if is_small or has_stalled or len(self.rounds) >= _ROUNDS_MAX:
            self.stop_copying()
            if not is_small and last.new_bytes > _HOPELESS_SHARE * last.size_bytes:
                self.way = MigrationMode.DISK
