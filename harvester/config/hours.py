"""Parses the times of the week at which a desktop lends, such as `Mon-Fri 18:00-08:00, Sat-Sun`."""

import re
from itertools import pairwise
from typing import NamedTuple

from harvester.errors import HarvesterError

ALWAYS = "always"
_DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_DAY_MIN = 24 * 60
_WEEK_MIN = 7 * _DAY_MIN
_LENGTH_MAX = 300
_TIME = r"\d\d?(?::\d\d ?(?:[ap]m)?| ?[ap]m)"
_PERIOD = re.compile(
    rf"(?:(?P<first>[a-z]+)(?:-(?P<last>[a-z]+))?)? ?(?:(?P<start>{_TIME})-(?P<end>{_TIME}))?", re.ASCII
)


class Hours(NamedTuple):
    text: str
    spans: tuple[tuple[int, int], ...]
    """Each span is a minute of the week and a length. One that passes midnight belongs to its first day."""

    @classmethod
    def parse(cls, text: str) -> "Hours":
        text = " ".join(text.split())
        if text.lower() == ALWAYS:
            return cls(ALWAYS, ((0, _WEEK_MIN),))
        if len(text) > _LENGTH_MAX:
            raise HarvesterError(f"the hours are over the limit of {_LENGTH_MAX} characters")
        words = re.sub(r" ?[-\N{EN DASH}] ?", "-", text.lower()).split(",")
        periods = [_period(word.strip()) for word in words]
        for one, other in pairwise(periods):
            day_then_times = not (one["last"] or one["start"]) and other["first"] and other["start"]
            times_without_day = one["first"] and one["start"] and not other["first"]
            if day_then_times or times_without_day:
                raise HarvesterError(
                    f"it is unclear which days go with which times in {text!r}; give each part both"
                )
        return cls(text, tuple(span for period in periods for span in _spans(period)))

    def allow(self, weekday: int, minute: int) -> bool:
        now = weekday * _DAY_MIN + minute
        return any((now - start) % _WEEK_MIN < length for start, length in self.spans)

    def allow_throughout(self, time_of_week_s: float, length_s: float) -> bool:
        first = int(time_of_week_s // 60)
        last = int((time_of_week_s + min(length_s, 60 * _WEEK_MIN)) // 60)
        return all(self.allow(0, minute) for minute in range(first, last + 1))

    def are_within(self, outer: "Hours") -> bool:
        return self._minutes() <= outer._minutes()

    def _minutes(self) -> set[int]:
        return {minute % _WEEK_MIN for start, length in self.spans for minute in range(start, start + length)}


def _period(word: str) -> re.Match[str]:
    if not word or not (match := _PERIOD.fullmatch(word)):
        raise HarvesterError(
            f"{word!r} is not a time of the week; write it like Mon-Fri 18:00-08:00, or {ALWAYS}"
        )
    return match


def _spans(period: re.Match[str]) -> list[tuple[int, int]]:
    first = _day(period["first"] or _DAYS[0])
    last = _day(period["last"] or period["first"] or _DAYS[-1])
    start, end = (_minute(period["start"]), _minute(period["end"])) if period["start"] else (0, _DAY_MIN)
    if start in (end, _DAY_MIN):
        raise HarvesterError(f"{period[0]!r} has no length; a whole day is 00:00-24:00")
    length = end - start if end > start else end - start + _DAY_MIN
    return [((first + day) * _DAY_MIN + start, length) for day in range((last - first) % 7 + 1)]


def _day(word: str) -> int:
    for number, name in enumerate(_DAYS):
        if len(word) >= 3 and name.startswith(word):
            return number
    raise HarvesterError(f"there is no day {word!r}; the days are Mon to Sun")


def _minute(word: str) -> int:
    hour, minute = (int(number or 0) for number in word.rstrip("apm ").partition(":")[::2])
    has_half = word.endswith("m")
    if minute > 59 or (not 1 <= hour <= 12 if has_half else hour * 60 + minute > _DAY_MIN):
        raise HarvesterError(f"there is no time {word!r}")
    if has_half:
        hour = hour % 12 + (12 if word.endswith("pm") else 0)
    return hour * 60 + minute
