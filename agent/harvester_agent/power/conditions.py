"""Watches what the core's decisions about sleep rest on: the rules, the battery and the wired interfaces."""

import math
from collections.abc import Callable

from harvester.host import wake_on_lan
from harvester.model.power import INTERFACES_MAX, WiredInterface
from harvester_agent import clock
from harvester_agent.core.events import PowerConditions
from harvester_agent.metrics import battery
from harvester_agent.owner.rules import OwnerRules
from harvester_agent.sensors.programs import Programs

_LOOK_EVERY_S = 5.0
_LIST_INTERFACES_EVERY_S = 60.0


class ConditionMonitor:
    def __init__(self, owner_rules: OwnerRules, post: Callable[[PowerConditions], None]) -> None:
        self._owner_rules = owner_rules
        self._post = post
        self._posted: PowerConditions | None = None
        self._looked_at = -math.inf
        self._listed_at = -math.inf
        self._is_on_battery = False
        self._programs = Programs()
        self._has_busy_program = False
        self._interfaces: tuple[WiredInterface, ...] = ()

    def look(self) -> None:
        rules = self._owner_rules
        if (now := clock.now()) > self._looked_at + _LOOK_EVERY_S:
            self._looked_at = now
            self._is_on_battery = battery.is_draining()
            busy_programs = rules.view.busy_programs
            self._has_busy_program = bool(busy_programs and self._programs.first_running(busy_programs))
        if now > self._listed_at + _LIST_INTERFACES_EVERY_S:
            self._listed_at = now
            self._interfaces = tuple(wake_on_lan.wired_interfaces())[:INTERFACES_MAX]
        may_keep_awake = rules.view.keep_awake and not (rules.damage or self._is_on_battery)
        conditions = PowerConditions(may_keep_awake, rules.hours, self._interfaces, self._has_busy_program)
        if conditions != self._posted:
            self._posted = conditions
            self._post(conditions)
