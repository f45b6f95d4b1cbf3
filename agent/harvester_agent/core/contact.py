"""An agent's side of its talk with one home. Reports go out on every change, and again until answered."""

import math

from msgspec.structs import replace

from harvester.messages import Orders, Report

_REPEAT_S = 2.0


class Contact:
    def __init__(self) -> None:
        self.connected = False
        self.draining = False
        self._heartbeat_s = _REPEAT_S
        self._sent: Report | None = None
        self._sent_at = -math.inf
        self._sequence = 0
        self._answered = 0

    @property
    def is_up_to_date(self) -> bool:
        return self._answered == self._sequence

    @property
    def due_at(self) -> float:
        if not self.connected:
            return math.inf
        return self._sent_at + (
            self._heartbeat_s if self.is_up_to_date else min(_REPEAT_S, self._heartbeat_s)
        )

    def connect(self) -> None:
        self.connected, self._sent = True, None

    def accept(self, orders: Orders) -> bool:
        """False for orders that newer ones have overtaken; obeying them could start an attempt twice."""
        if orders.sequence < self._answered:
            return False
        self._answered, self._heartbeat_s, self.draining = (
            orders.sequence,
            orders.heartbeat_s,
            orders.draining,
        )
        return True

    def to_send(self, report: Report, now: float) -> Report | None:
        if not self.connected or (report == self._sent and now < self.due_at):
            return None
        self._sent, self._sent_at = report, now
        self._sequence += 1
        return replace(report, sequence=self._sequence)
