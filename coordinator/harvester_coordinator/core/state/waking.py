"""What a coordinator knows, while it runs, about waking its machines."""

import math
from dataclasses import dataclass, field

from harvester.model.power import WiredInterface
from harvester_coordinator.core.actions import Wake


@dataclass
class WakeUp:
    """One effort to wake a machine. It lasts until the machine has had time to take guests."""

    until: float
    packets: int = 0
    sent_at: float = -math.inf
    has_woken: bool = False
    has_been_available: bool = False


@dataclass
class WakeHistory:
    """Counts the wake-ups since a machine last had a task, whether it slept on or woke for nothing."""

    count: int = 0
    next_at: float = -math.inf
    has_failed: bool = False
    """The machine did not wake the last time."""


@dataclass
class Waking:
    allowed: tuple[str, ...] = ()
    """The admin lets jobs wake the machines that have these names, patterns or labels."""
    wakeable: set[str] = field(default_factory=set)
    """These are the machines that `allowed` selects."""
    selected_from: int = 0
    """They were selected from this version of the index of machines."""
    own_interfaces: tuple[WiredInterface, ...] = ()
    """The coordinator's own machine has these."""
    wake_ups: dict[str, WakeUp] = field(default_factory=dict)
    histories: dict[str, WakeHistory] = field(default_factory=dict)
    packets: list[Wake] = field(default_factory=list)
    """These are sent at the end of this event."""
    relayed: dict[str, list[WiredInterface]] = field(default_factory=dict)
    """The orders of this event ask each of these agents to wake its neighbours."""
    reviewed_at: float = -math.inf

    def take_packets(self) -> list[Wake]:
        packets = self.packets
        self.packets = []
        self.relayed.clear()
        return packets
