"""What a coordinator stores about its alerts, so that a restart neither repeats nor loses one."""

from msgspec import Struct


class Trouble(Struct, frozen=True, order=True, array_like=True):
    """Something that is wrong with one machine."""

    kind: str
    """This is one of the kinds below, or the name of a failing check after `CHECK`."""
    machine: str


LOST = "lost"
FAILED_UPGRADE = "failed upgrade"
FAILED_BACKUP = "failed backup"
LOW_DISK = "low disk"
"""This is about the coordinator's own disk. An agent's has a check."""
CHECK = "check "


class UnsentAlert(Struct):
    destination: str
    """This is a digest of the URL, which may hold a password."""
    title: str
    lines: tuple[str, ...]
    is_good_news: bool
    due_at: float = 0.0
    failures: int = 0


class AlertRecord(Struct):
    """Its times are by the coordinator's own clock."""

    told: set[Trouble] = set()
    """The admin has been told of these, and not yet of their end."""
    recoveries: list[tuple[Trouble, float]] = []
    """These troubles have ended lately, each at the given time."""
    unsent: list[UnsentAlert] = []

    @property
    def id(self) -> str:
        return ""
