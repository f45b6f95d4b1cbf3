"""What a machine says before it sleeps, so that its coordinator can wake it."""

from ipaddress import IPv4Address, IPv4Network
from typing import Annotated

from msgspec import Meta, Struct

from harvester.model.fields import Seconds

WEEK_S = 7 * 86400
INTERFACES_MAX = 8
WINDOWS_MAX = 256

MacAddress = Annotated[str, Meta(pattern=r"\A[0-9a-f]{2}(:[0-9a-f]{2}){5}\Z")]


class WiredInterface(Struct, frozen=True):
    mac: MacAddress
    address: Annotated[str, Meta(max_length=15)]
    """This is an IPv4 address."""
    prefix_length: Annotated[int, Meta(ge=1, le=30)]

    def __post_init__(self) -> None:
        IPv4Address(self.address)

    def is_on_the_subnet_of(self, other: "WiredInterface") -> bool:
        return IPv4Address(self.address) in other.subnet

    @property
    def subnet(self) -> IPv4Network:
        return IPv4Network((self.address, self.prefix_length), strict=False)


class SleepNotice(Struct, frozen=True):
    """Says when a machine may be woken. Its times count from the moment at which it fell asleep."""

    windows: Annotated[tuple[tuple[Seconds, Seconds], ...], Meta(max_length=WINDOWS_MAX)] = ()
    """It lends from the start to the end of each, and again every week. With none, it is never woken."""
    paused_for_s: Seconds = 0.0
    ready_in_s: Seconds = 0.0
    """Once it is awake, it waits this long for its owner before it takes guests."""
    time_of_week_s: Seconds = 0.0
    """The machine fell asleep this long after the start of Monday, by its own clock."""

    def lends_from(self, start_s: float, length_s: float) -> bool:
        """Says whether the machine lends for the whole of this time."""
        if start_s < self.paused_for_s:
            return False
        start_s %= WEEK_S
        reached_s = start_s
        for week_s in (0, WEEK_S):
            for opens_s, closes_s in self.windows:
                if week_s + opens_s <= reached_s:
                    reached_s = max(reached_s, week_s + closes_s)
        return reached_s >= start_s + length_s
