"""Whether one of the owner's rules forbids lending just now."""

import math
import threading
import time

from harvester.model import Availability
from harvester_agent import clock
from harvester_agent.owner.rules import RuleBook
from harvester_agent.sensors import battery
from harvester_agent.sensors.programs import Programs

_BATTERY_S = 5.0


class Vetoes:
    def __init__(self, book: RuleBook) -> None:
        self.lock = threading.Lock()
        """Held from a look until its verdict is posted, so that an older one cannot overtake it."""
        self._book = book
        self._programs = Programs()
        self._on_battery, self._battery_read_at = False, -math.inf

    def look(self) -> tuple[Availability, str] | None:
        rules, here = self._book.settings, time.localtime()
        if self._book.damage:
            return Availability.PAUSED, self._book.damage
        if not rules.hours.allow(here.tm_wday, 60 * here.tm_hour + here.tm_min):
            return Availability.PAUSED, f"outside its hours, which are {rules.hours.text}"
        if not (rules.on_battery or rules.dedicated) and self._is_on_battery():
            return Availability.PAUSED, "on battery"
        if rules.busy_programs and (name := self._programs.first_running(rules.busy_programs)):
            return Availability.OWNER, f"the owner is running {name}"
        return None

    def _is_on_battery(self) -> bool:
        if (now := clock.now()) > self._battery_read_at + _BATTERY_S:
            self._on_battery, self._battery_read_at = battery.is_draining(), now
        return self._on_battery
