"""Decides when to report to one home: at each change, again until answered, and as a heartbeat."""

import math

from msgspec.structs import replace

from harvester.protocol.messages import Orders, Report

_REPEAT_S = 2.0
_USAGE_EVERY_S_MIN = 1.0
_USAGE_EVERY_SHARE = 0.1
"""New figures of usage wait for this share of the time that their attempt has run, or for a heartbeat."""


class ReportSender:
    def __init__(self, sequence: int) -> None:
        self.connected = False
        self.draining = False
        self.sequence = self._answered = sequence
        self._epoch = 0
        self._heartbeat_s = _REPEAT_S
        self._tells_changes = True
        self._sent: Report | None = None
        self._sent_at = -math.inf

    @property
    def is_up_to_date(self) -> bool:
        return self._answered == self.sequence

    @property
    def due_at(self) -> float:
        if not self.connected:
            return math.inf
        return self._sent_at + (
            self._heartbeat_s if self.is_up_to_date else min(_REPEAT_S, self._heartbeat_s)
        )

    def connect(self) -> None:
        self.connected = True
        self._sent = None

    def accept(self, orders: Orders) -> bool:
        """Returns False for orders that newer ones have overtaken, or that come from a deposed leader.

        Obeying those could start an attempt twice.
        """
        if 0 < orders.epoch < self._epoch:
            return False
        self._epoch = orders.epoch
        if orders.sequence < self._answered:
            return False
        self._answered = orders.sequence
        self._heartbeat_s = orders.heartbeat_s
        self.draining = orders.draining
        self._tells_changes = orders.tell_changes
        if orders.poll:
            self._sent = None
        return True

    def to_send(self, report: Report, now: float) -> Report | None:
        if not self.connected or (now < self.due_at and not self._is_news(report, now)):
            return None
        self._sent = report
        self._sent_at = now
        self.sequence += 1
        return replace(report, sequence=self.sequence)

    def _is_news(self, report: Report, now: float) -> bool:
        if (sent := self._sent) is None:
            return True
        if now - self._sent_at < _usage_every_s(report):
            report = report.without_usage()
            sent = sent.without_usage()
        if self._tells_changes or sent.availability.is_away or report.availability.is_away:
            return report != sent
        return _cannot_wait(report) != _cannot_wait(sent)


def _cannot_wait(report: Report) -> tuple[object, ...]:
    """Returns the parts of a report whose changes are told at once, whatever the home's policy."""
    upkeep = report.settings, report.checkup, report.is_leaving
    return report.attempts, report.foreign_attempts, report.machine, *upkeep


def _usage_every_s(report: Report) -> float:
    """Young attempts are reported often, so that their figures are never far from the truth."""
    youngest_s = min((each.usage.run_s for each in report.attempts if each.usage), default=0.0)
    return max(_USAGE_EVERY_S_MIN, _USAGE_EVERY_SHARE * youngest_s)
