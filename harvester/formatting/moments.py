"""Parses and formats points in time as people type and read them, in this machine's time zone."""

import time
from datetime import date, datetime, timedelta
from datetime import time as time_of_day

from harvester.errors import HarvesterError
from harvester.formatting.units import parse_duration

_YEAR_MAX = 9000


def parse_moment(text: str) -> float:
    """Parses a moment. A time of day without a date means its next occurrence."""
    word = text.strip()
    now = datetime.now()
    if word.lower() == "now":
        return now.timestamp()
    try:
        if "-" in word:
            return max(0.0, datetime.fromisoformat(word).timestamp())
        if ":" in word:
            today = datetime.combine(now, time_of_day.fromisoformat(word.zfill(5)))
            return (today if today.timestamp() > now.timestamp() else today + timedelta(days=1)).timestamp()
        return now.timestamp() + parse_duration(word.removeprefix("+"))
    except (ValueError, OverflowError, HarvesterError):
        raise HarvesterError(f"{text!r} is not a time; write now, 2h, 18:00 or '2027-03-01 09:00'") from None


def parse_end(text: str) -> float:
    """Parses the end of a period. A date without a time includes that whole day."""
    try:
        last_day = date.fromisoformat(text.strip())
    except ValueError:
        return parse_moment(text)
    if last_day.year > _YEAR_MAX:
        raise HarvesterError(f"{text!r} is too far away; give an earlier date")
    return parse_moment(f"{last_day} 23:59:59")


def format_local_time(at: float | None, layout: str = "%Y-%m-%d %H:%M:%S") -> str:
    """Writes a time without its zone, as for a table. One that is not known is a dash."""
    return "-" if at is None else time.strftime(layout, time.localtime(at))


def format_moment(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(moment))
