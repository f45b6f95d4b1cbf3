"""Decides whether the desktop is free. Any doubt means that its owner is here."""

import math

from harvester.model import Availability
from harvester_agent.core import events, reasons
from harvester_agent.core.events import AvailabilityEvent
from harvester_agent.core.policy import AgentPolicy
from harvester_agent.core.reasons import LendingStatus
from harvester_agent.core.sensor_events import SILENCE_S, SensorHealth

_LOAD_SMOOTHING_S = 5.0
_MISSED_SAMPLES_MAX = 15


class AvailabilityTracker:
    """Combines input, load, pauses, the owner's rules and the sensors' health into one answer."""

    def __init__(self, policy: AgentPolicy, dedicated: bool) -> None:
        self.last_input_at = -math.inf
        self.sample = events.Sampled()
        self._policy = policy
        self._dedicated = dedicated
        self._input_kind = ""
        self._pause: events.Paused | None = None
        self._veto: LendingStatus | None = None
        self._sensors: tuple[SensorHealth, ...] = (SensorHealth("first", None),)
        self._sampled_at: float | None = None
        self._is_overdue = False
        self._load = 0.0
        self._last_busy_at = -math.inf
        self._settled_at = -math.inf
        """Activity up to this time no longer counts, although `idle_after_s` has grown since."""

    def change_policy(self, policy: AgentPolicy, now: float, *, has_guests: bool) -> None:
        """A longer quiet time is no reason to evict guests from a machine whose owner is still away."""
        if has_guests and not self._activity(now):
            self._settled_at = max(self.last_input_at, self._last_busy_at)
        self._policy = policy

    def note(self, event: AvailabilityEvent, now: float) -> None:
        match event:
            case events.Input(at, kind) if at > self.last_input_at:
                self.last_input_at = at
                self._input_kind = kind
            case events.Paused():
                self._pause = event
            case events.Resumed():
                self._pause = None
            case events.Vetoed(veto):
                self._veto = veto
            case SensorHealth():
                self._sensors = (event, *(each for each in self._sensors if each.name != event.name))
            case events.SampleOverdue():
                self._is_overdue = True
            case events.Sampled():
                self._is_overdue = False
                if self._veto and self._veto.state is Availability.OWNER:
                    self.last_input_at = now
                    self._input_kind = "a program that counts as busy"
                self._sensors = event.sensors
                self.sample = event
                elapsed_s = 0 if self._sampled_at is None else now - self._sampled_at
                self._load += (event.foreign_cores - self._load) * -math.expm1(-elapsed_s / _LOAD_SMOOTHING_S)
                self._sampled_at = now
                if self._load > self._policy.max_load:
                    self._last_busy_at = now

    def availability(self, now: float) -> LendingStatus:
        if self._policy.barred:
            return LendingStatus(Availability.PAUSED, self._policy.barred)
        if self._pause and self.is_paused(now):
            return LendingStatus(Availability.PAUSED, "paused at the machine", self._pause.private_reason)
        if self._veto:
            return self._veto
        if self._dedicated:
            return LendingStatus(Availability.AVAILABLE, "dedicated")
        return (
            self._sensor_trouble(now) or self._activity(now) or LendingStatus(Availability.AVAILABLE, "idle")
        )

    def is_available(self, now: float) -> bool:
        return self.availability(now).state is Availability.AVAILABLE

    @property
    def last_use_at(self) -> float:
        """Returns when the owner last used the machine, or infinity while a sensor cannot tell."""
        if not self._dedicated and self._sensor_trouble(self._sampled_at or 0.0):
            return math.inf
        return max(self.last_input_at, self._last_busy_at)

    @property
    def is_barred(self) -> bool:
        """Says whether the machine is withheld for a reason that time alone will not end."""
        return bool(self._policy.barred or (self._veto and self._veto.state is Availability.OWNER))

    @property
    def paused_until(self) -> float:
        return self._pause.until if self._pause else -math.inf

    def is_paused(self, now: float) -> bool:
        return now < self.paused_until

    @property
    def shortage(self) -> str:
        """Says why the machine takes no more guests, although those that it has may stay."""
        if self.sample.memory_is_short:
            return "it is short of memory"
        if self.sample.disk_is_short:
            return "its disk is down to the owner's reserve"
        if self._is_overdue:
            return "its agent has fallen behind in measuring it"
        return ""

    def deadlines(self) -> list[float]:
        idle_at = max(self.last_input_at, self._last_busy_at) + self._policy.idle_after_s
        return [idle_at, self._stale_at, self._pause.until if self._pause else math.inf]

    @property
    def _stale_at(self) -> float:
        if self._sampled_at is None:
            return math.inf
        return self._sampled_at + _MISSED_SAMPLES_MAX * self._policy.sample_every_s

    def _sensor_trouble(self, now: float) -> LendingStatus | None:
        if now >= self._stale_at:
            return reasons.in_use("the agent has fallen behind in looking at this machine")
        for sensor in self._sensors:
            name = sensor.name
            if sensor.trouble:
                why = f"the {name} sensor cannot tell whether you are here: {sensor.trouble}"
                return reasons.sensor_failure(name, why)
            if sensor.heard_at is None or self._sampled_at is None:
                return LendingStatus(Availability.OWNER, f"waiting for the {name} sensor")
            if self._sampled_at - sensor.heard_at > SILENCE_S:
                return reasons.sensor_failure(name, f"the {name} sensor has stopped answering")
        return None

    def _activity(self, now: float) -> LendingStatus | None:
        if self._is_recent(self.last_input_at, now):
            return reasons.in_use(f"you are using {self._input_kind}")
        if self._load > self._policy.max_load or self._is_recent(self._last_busy_at, now):
            return reasons.in_use(f"your programs put the load over {self._policy.max_load:g}")
        return None

    def _is_recent(self, activity_at: float, now: float) -> bool:
        return activity_at > self._settled_at and now < activity_at + self._policy.idle_after_s
