"""Sends the core's Wake-on-LAN packets, and tells it which machines it may wake, and from which subnets."""

import math
from collections.abc import Callable

from harvester.host import wake_on_lan
from harvester_coordinator.core.actions import Wake
from harvester_coordinator.core.events import WakingConfigured
from harvester_coordinator.storage.audit_log import AuditLog

_LOOK_EVERY_S = 60.0


class Waker:
    def __init__(self, apply: Callable[[WakingConfigured], None]) -> None:
        self._apply = apply
        self._told = WakingConfigured((), ())
        self._looked_at = -math.inf

    def review(self, allowed: tuple[str, ...], now: float) -> None:
        if allowed == self._told.allowed and now < self._looked_at + _LOOK_EVERY_S:
            return
        self._looked_at = now
        configured = WakingConfigured(allowed, tuple(wake_on_lan.wired_interfaces()) if allowed else ())
        if configured != self._told:
            self._told = configured
            self._apply(configured)


def send(action: Wake, audit: AuditLog, site: str) -> None:
    sender = "a neighbour" if action.is_relayed else "the coordinator"
    detail = f"a packet for {action.interface.mac}, from {sender}"
    audit.record(site, "wake", action.machine_name, detail, machine=action.machine_name)
    if not action.is_relayed:
        wake_on_lan.wake(action.interface)
