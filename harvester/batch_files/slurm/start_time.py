"""Reads `--begin`, in the submitter's time zone."""

import re
from datetime import date, datetime, time, timedelta

from harvester.errors import HarvesterError

_UNITS_S = {"second": 1, "minute": 60, "hour": 3600, "day": 86400, "week": 7 * 86400}
_NAMED_HOURS = {"midnight": 0, "elevenses": 11, "noon": 12, "fika": 15, "teatime": 16}
_RELATIVE = re.compile(rf"now(?: *([-+]) *([0-9]{{1,9}}) *(?:({'|'.join(_UNITS_S)})s?)?)?")
_DATE = (
    r"(?P<word>today|tomorrow)|(?P<iso>[0-9]{4}-[0-9]{2}-[0-9]{2})|(?P<packed>[0-9]{4}(?:[0-9]{2})?)(?![0-9:])"
    r"|(?P<parted>[0-9]{1,2}[/.][0-9]{1,2}(?:[/.][0-9]{2})?)"
)
_TIME = (
    rf"(?P<named>{'|'.join(_NAMED_HOURS)})"
    r"|(?P<hour>[0-9]{1,2})(?=:| ?[ap]m)"
    r"(?::(?P<minute>[0-9]{2})(?::(?P<second>[0-9]{2}))?)? ?(?P<half>[ap]m)?"
)
_ABSOLUTE = re.compile(rf"(?=.)(?:(?:{_DATE})[-t ]?)?(?:{_TIME})?")
_CURE = "write it like 16:00, now+1hour, tomorrow or 2030-01-20T12:34:00"


def start_time(text: str, now: float) -> float:
    """Returns seconds since the epoch. A time of day or a date that has passed stands for the next one."""
    text = text.strip().lower()
    if relative := _RELATIVE.fullmatch(text):
        sign, amount, unit = relative.groups()
        return now if sign != "+" else now + int(amount) * _UNITS_S[unit or "second"]
    if not (found := _ABSOLUTE.fullmatch(text)):
        raise HarvesterError(f"this is not a time; {_CURE}")
    present = datetime.fromtimestamp(now)
    try:
        moments = [
            datetime.combine(day, _time_of_day(found)) for day in _possible_days(found, present.date())
        ]
        return max(now, next((each for each in moments if each >= present), present).timestamp())
    except (ValueError, OverflowError):
        raise HarvesterError(f"there is no such day or hour; {_CURE}") from None


def _time_of_day(found: re.Match[str]) -> time:
    if found["named"]:
        return time(_NAMED_HOURS[found["named"]])
    hour = int(found["hour"] or 0)
    if found["half"] and hour <= 12:
        hour = hour % 12 + (12 if found["half"] == "pm" else 0)
    return time(hour, int(found["minute"] or 0), int(found["second"] or 0))


def _possible_days(found: re.Match[str], today: date) -> list[date]:
    tomorrow = today + timedelta(days=1)
    if found["word"]:
        return [today if found["word"] == "today" else tomorrow]
    if found["iso"]:
        return [date.fromisoformat(found["iso"])]
    if numbers := found["packed"] or found["parted"]:
        month, day, *year = map(int, re.findall("[0-9]{1,2}", numbers))
        years = [2000 + year[0]] if year else [today.year, today.year + 1]
        return [date(each, month, day) for each in years]
    return [today, tomorrow]
