"""Decides when a trouble, or its end, is worth telling. It does no I/O.

A change counts once it has lasted for the hold time. The message then waits as long again, so that the
machines of one power cut, which fall silent a heartbeat apart, are all in it.
"""

from collections import Counter
from collections.abc import Set
from typing import NamedTuple

from harvester_coordinator.storage.alert_record import AlertRecord, Trouble

_RELAPSE_FACTOR = 10
"""Each time that a trouble has come back, its end must last this many times longer before it is told."""
_RECOVERY_S_MAX = 6 * 3600.0
_MEMORY_S = 24 * 3600.0


class News(NamedTuple):
    begun: list[Trouble]
    ended: list[Trouble]


class Debouncer:
    def __init__(self, record: AlertRecord, hold_s: float) -> None:
        self._record = record
        self._hold_s = hold_s
        self._counts_at: dict[Trouble, float] = {}
        """This has each trouble that has begun or ended untold, with the time at which that will count."""

    def review(self, troubles: Set[Trouble], now: float) -> News | None:
        """Takes all that is wrong now. If it returns news, it has noted in the record that they are told."""
        record = self._record
        recoveries = [(trouble, at) for trouble, at in record.recoveries if now - at < _MEMORY_S]
        relapses = Counter(trouble for trouble, _ in recoveries)
        self._counts_at = {
            trouble: self._counts_at.get(trouble, now + self._must_last_s(trouble, relapses[trouble]))
            for trouble in troubles ^ record.told
        }
        if not self._counts_at or now < min(self._counts_at.values()) + self._hold_s:
            return None
        counting = {trouble for trouble, at in self._counts_at.items() if at <= now}
        news = News(sorted(counting - record.told), sorted(counting & record.told))
        record.told = record.told ^ counting
        record.recoveries = recoveries + [(trouble, now) for trouble in news.ended]
        self._counts_at = {trouble: at for trouble, at in self._counts_at.items() if at > now}
        return news

    def _must_last_s(self, trouble: Trouble, relapses: int) -> float:
        if trouble not in self._record.told:
            return self._hold_s
        return max(self._hold_s, min(self._hold_s * float(_RELAPSE_FACTOR**relapses), _RECOVERY_S_MAX))
