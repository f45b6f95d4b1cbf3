"""Models a desktop's sleep: its own idle timer, its network card, and the power that it draws."""

import math
from collections import Counter
from collections.abc import Callable
from enum import StrEnum
from typing import TYPE_CHECKING

from harvester.config.hours import ALWAYS, Hours
from harvester.model.power import WiredInterface
from harvester_agent.core import events
from harvester_simulator.event_loop import Timer

if TYPE_CHECKING:
    from harvester_simulator.desktop import Desktop
    from harvester_simulator.world import World

ASLEEP_W = 2.0
IDLE_W = 40.0
GUEST_W = 30.0
"""A desktop draws this much more while a guest runs. The three figures are assumed, and not measured."""
OWN_IDLE_S = 1200.0
RESUME_S = 15.0
_DELAY_S_MAX = 5.0


class PowerMode(StrEnum):
    ALWAYS_ON = "always-on"
    SLEEP = "sleep"
    """Desktops sleep when their owners are idle, whatever their guests are doing."""
    KEEP_AWAKE = "keep-awake"
    WAKE = "wake"


def interface_of(number: int, subnet: int) -> WiredInterface:
    """Number 0 is a coordinator's."""
    high, low = divmod(number + 1, 256)
    return WiredInterface(f"02:00:00:{subnet:02x}:{high:02x}:{low:02x}", f"10.{subnet}.{high}.{low}", 16)


def kilowatt_hours(machine_s: float, asleep_s: float, worked_s: float) -> float:
    joules = ASLEEP_W * asleep_s + IDLE_W * (machine_s - asleep_s) + GUEST_W * worked_s
    return joules / 3.6e6


class SimulatedPower:
    """Puts one desktop to sleep as GNOME would, once after each input, and wakes it.

    Unlike a real machine, it waits for the last guest to leave before it sleeps.
    """

    def __init__(self, world: "World", desktop: "Desktop") -> None:
        self.conditions = events.PowerConditions(hours=(Hours.parse(ALWAYS),))
        self.card_wakes = True
        self.happened = Counter[str]()
        self.is_asleep = False
        self._world = world
        self._clock = world.clock
        self._desktop = desktop
        self._own_idle_s = math.inf
        self._resume_s = RESUME_S
        self._idle_timer = Timer(world.clock, self._ring)
        self._woke_at = -math.inf
        self._asleep_at = 0.0
        self._slept_s = 0.0
        self._announced_at: float | None = None
        self._postponed: list[Callable[[], None]] = []

    @property
    def slept_s(self) -> float:
        return self._slept_s + (self._clock.now - self._asleep_at if self.is_asleep else 0.0)

    @property
    def address(self) -> str:
        return next((each.address for each in self.conditions.interfaces), "")

    def sleep_when_idle_for(self, own_idle_s: float, resume_s: float = RESUME_S) -> None:
        self._own_idle_s = own_idle_s
        self._resume_s = resume_s
        self.start_timer()

    def start_timer(self) -> None:
        if self._own_idle_s < math.inf:
            self._idle_timer.set(self._idle_at)

    def postpone(self, call: Callable[[], None]) -> None:
        self._postponed.append(call)

    def begin_to_sleep(self) -> None:
        if self._announced_at is None and not self.is_asleep:
            self._announced_at = self._clock.now
            self._desktop.handle(events.Sleeping())
            self._clock.after(_DELAY_S_MAX + 0.001, self.sleep_if_ready)

    def sleep_if_ready(self) -> None:
        if self._announced_at is None:
            return
        core = self._desktop.core
        if core.sleep.notice is None:  # The agent has given up waiting for the sleep, or has restarted.
            self._announced_at = None
            return
        is_late = self._clock.now >= self._announced_at + _DELAY_S_MAX
        if (is_late or not core.delays_sleep) and all(guest.ended for guest in self._desktop.guests.values()):
            self._announced_at = None
            self.is_asleep = True
            self._asleep_at = self._clock.now
            self.happened["slept"] += 1

    def hear_packet(self) -> None:
        if self.is_asleep and self.card_wakes and self._world.rng.random() >= self._world.network.loss:
            self.happened["woken"] += 1
            self._clock.after(self._resume_s, self.wake)

    def wake(self) -> None:
        if not self.is_asleep and self._announced_at is None:
            return
        self._slept_s = self.slept_s
        self.is_asleep = False
        self._announced_at = None
        self._woke_at = self._clock.now
        self._desktop.handle(events.Woke())
        self._desktop.handle(events.Sampled(local_s=self._clock.now))
        postponed = self._postponed
        self._postponed = []
        for call in postponed:
            call()
        self.start_timer()

    @property
    def last_input_at(self) -> float:
        """Waking counts as input, for the desktop's timer and for the agent."""
        return max(self._woke_at, self._desktop.owner_leaves_at)

    @property
    def _idle_at(self) -> float:
        return max(0.0, self.last_input_at) + self._own_idle_s

    def _ring(self) -> None:
        if self._clock.now < self._idle_at:
            self.start_timer()
        elif self._desktop.core.sleep.keeps_awake:
            self.happened["kept awake"] += 1
        else:
            self.begin_to_sleep()
