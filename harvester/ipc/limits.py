"""Defines the admin's limits on a desktop's rules.

The agent enforces them, and the tray's menu follows them.
"""

from msgspec import Struct

from harvester.config.hours import ALWAYS, Hours


class AdminLimits(Struct, frozen=True):
    """The most that a login may lend. A setting that the admin has left out limits nothing."""

    hours: str = ALWAYS
    cpus: int | None = None
    memory_bytes: int | None = None
    allows_battery: bool = True
    allows_keep_awake: bool = True
    busy_programs: tuple[str, ...] = ()
    """These count as the owner, whatever the owner's own list says."""

    def allows_hours(self, hours: Hours) -> bool:
        return hours.are_within(Hours.parse(self.hours))
