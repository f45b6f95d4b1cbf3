"""Learns when in the week a desktop is wanted back. The record never leaves it; only the forecast does.

The week has half-hour slots. A slot is *hit* if the machine was taken back in it, or was never free in it,
whether for its owner, a rule, or being switched off. A slot's chance of a hit is its own record, filled out
by that of the same time on like days, plus the machine's rate of hits at times that are usually quiet.
"""

import math
from typing import Annotated

from msgspec import Meta, Struct

from harvester.model.forecast import CERTAIN, HORIZONS_S, UNKNOWN, Forecast

SLOT_S = 1800
_DAY = 48
_WEEK = 336
_WEEKDAYS = range(5)
_WEEKEND = range(5, 7)
_KEPT_EACH_WEEK = 0.8
_WEIGHT_OF_LIKE_DAYS = 0.3
_WEIGHT_OF_A_GUESS = 0.1
"""The first weight is in weeks of a slot's own record, and the second is in similar days."""
_QUIET = 0.15
_QUIET_SLOTS_KEPT = 1500
_CHANCE_MAX = 0.95
_ABSENCE_SLOTS_MAX = 4 * _DAY
"""A longer gap in the record is a holiday or a change of date, and says nothing of the week."""
_FORECAST_EVERY_S = 300.0
_LIKELY = 0.5
_WARNING_S = 3600.0
"""An owner is expected from this long before. A classroom's memory takes half of that over a gigabit link."""

_Slots = Annotated[tuple[Annotated[float, Meta(ge=0, le=10)], ...], Meta(min_length=_WEEK, max_length=_WEEK)]


class IdleHistory(Struct, frozen=True):
    seen: _Slots = (0.0,) * _WEEK
    hits: _Slots = (0.0,) * _WEEK
    quiet_slots: Annotated[float, Meta(ge=0)] = 0.0
    surprises: Annotated[float, Meta(ge=0)] = 0.0
    slot: int | None = None
    """This slot is in progress. Slots are counted from a Monday."""


class IdleForecaster:
    def __init__(self, record: IdleHistory) -> None:
        self.record = record
        self.forecast: Forecast = UNKNOWN
        self.owner_expected_at = math.inf
        """If the record makes a return likely within the hour, its slot begins or began at this time."""
        self._offset_s: float | None = None
        self._is_free = False
        self._has_been_free = False
        self._was_taken_back = False
        self._free_since = self._forecast_at = -math.inf

    def set_clock(self, local_s: float, now: float) -> None:
        """Tells the forecast where in the week `now` lies.

        `local_s` is the local time, counted from the start of some Monday.
        """
        self._offset_s = local_s - now

    def note(self, is_free: bool, now: float) -> None:
        if self._offset_s is None:
            return
        self._advance(int((now + self._offset_s) // SLOT_S))
        self._was_taken_back |= self._is_free and not is_free
        self._has_been_free |= is_free
        if is_free and not self._is_free:
            self._free_since = now
            self._forecast_at = -math.inf
        self._is_free = is_free
        if is_free and now >= self._forecast_at + _FORECAST_EVERY_S:
            self.forecast = self._predict(now + self._offset_s, now - self._free_since)
            self.owner_expected_at = self._first_likely_return(now + self._offset_s) - self._offset_s
            self._forecast_at = now

    def _advance(self, slot: int) -> None:
        record = self.record
        if slot == record.slot:
            return
        seen = [*record.seen]
        hits = [*record.hits]
        quiet = record.quiet_slots
        surprises = record.surprises
        is_known = record.slot is not None and slot - record.slot <= _ABSENCE_SLOTS_MAX
        for past in range(record.slot or 0, slot) if is_known else ():
            was_hit = self._was_taken_back or not self._has_been_free
            index = past % _WEEK
            like_hits, like_seen = _on_like_days(record, index)
            if like_hits < _QUIET * like_seen:
                kept = 1 - 1 / _QUIET_SLOTS_KEPT
                quiet = kept * quiet + 1
                surprises = kept * surprises + was_hit
            seen[index] = _KEPT_EACH_WEEK * seen[index] + 1
            hits[index] = _KEPT_EACH_WEEK * hits[index] + was_hit
            self._was_taken_back = False
            self._has_been_free = self._is_free
        self.record = IdleHistory(tuple(seen), tuple(hits), quiet, surprises, slot)

    def _predict(self, local_s: float, free_s: float) -> Forecast:
        record = self.record
        chances = []
        guess = 0.5 * SLOT_S / (SLOT_S + free_s)  # With no record, the longer idle the safer.
        surprise = record.surprises / (record.quiet_slots + _DAY)
        at_s = local_s
        staying = 1.0
        for horizon_s in HORIZONS_S:
            while at_s < local_s + horizon_s:
                slot = int(at_s // SLOT_S)
                until_s = min((slot + 1) * SLOT_S, local_s + horizon_s)
                own = _chance_of_hit(record, slot, guess)
                staying *= (1 - min(_CHANCE_MAX, own + surprise)) ** ((until_s - at_s) / SLOT_S)
                at_s = until_s
            chances.append(round(CERTAIN * (1 - staying)))
        return tuple(chances)

    def _first_likely_return(self, local_s: float) -> float:
        """Goes by the record alone, so a machine that has none expects nobody."""
        slots = range(int(local_s // SLOT_S), int((local_s + _WARNING_S) // SLOT_S) + 1)
        likely = (slot for slot in slots if _chance_of_hit(self.record, slot, guess=0) >= _LIKELY)
        return next(likely, math.inf) * SLOT_S


def _chance_of_hit(record: IdleHistory, slot: int, guess: float) -> float:
    index = slot % _WEEK
    like_hits, like_seen = _on_like_days(record, index)
    like = (like_hits + _WEIGHT_OF_A_GUESS * guess) / (like_seen + _WEIGHT_OF_A_GUESS)
    return (record.hits[index] + _WEIGHT_OF_LIKE_DAYS * like) / (record.seen[index] + _WEIGHT_OF_LIKE_DAYS)


def _on_like_days(record: IdleHistory, index: int) -> tuple[float, float]:
    """Returns the hits and the observations at this time of day, over all weekdays or the whole weekend."""
    day, time = divmod(index, _DAY)
    days = _WEEKDAYS if day in _WEEKDAYS else _WEEKEND
    alike = slice(days.start * _DAY + time, days.stop * _DAY, _DAY)
    return sum(record.hits[alike]), sum(record.seen[alike])
