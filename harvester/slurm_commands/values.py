"""Writes times and sizes as Slurm's listings do, and reads the times that select jobs."""

import os
import re
import time
from datetime import datetime, timedelta

from harvester.errors import HarvesterError
from harvester.formatting.text import printable

UNITS = "KMGTP"
_ISO = "%Y-%m-%dT%H:%M:%S"
_SECONDS_IN = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86400, "weeks": 604800}
_DATES = (_ISO, "%Y-%m-%dT%H:%M", "%Y-%m-%dT%H", "%Y-%m-%d", "%Y-%m-%d-%H:%M:%S", "%Y-%m-%d-%H:%M")
_AMERICAN_DATES = ("%m/%d/%y-%H:%M:%S", "%m/%d/%y-%H:%M", "%m/%d/%y", "%m.%d.%y", "%m%d%y")


def as_cell(text: str, separator: str = "") -> str:
    """Spells out whatever in a user's text could steer a terminal, start a line or start a column."""
    text = printable(text)
    return text.replace(separator, f"\\x{ord(separator[0]):02x}") if separator else text


def duration(seconds: float) -> str:
    """Writes `[D-]HH:MM:SS`, as sacct and scontrol do."""
    minutes, second = divmod(int(seconds), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    clock = f"{hour:02}:{minute:02}:{second:02}"
    return f"{days}-{clock}" if days else clock


def short_duration(seconds: float) -> str:
    """Writes `M:SS`, `H:MM:SS` or `D-HH:MM:SS`, as squeue and sinfo do."""
    return duration(seconds).removeprefix("00:").removeprefix("0")


def cpu_time(seconds: float) -> str:
    """Writes milliseconds too, for less than an hour."""
    if not 0 < seconds < _SECONDS_IN["hours"]:
        return duration(seconds)
    return f"{duration(seconds).removeprefix('00:')}.{int(seconds % 1 * 1000):03}"


def instant(at: float | None, unknown: str) -> str:
    if at is None:
        return unknown
    chosen = os.environ.get("SLURM_TIME_FORMAT", "")
    return time.strftime(chosen if "%" in chosen else _ISO, time.localtime(at))


def size(size_bytes: int, unit: str | None = None, smallest: str = "M") -> str:
    """Writes a size in this unit, or else in the largest unit that leaves a whole number or a half."""
    place = UNITS.index(smallest)
    amount = float(size_bytes >> 10 * (place + 1))
    if not amount:
        return "0"
    if unit:
        amount *= 1024.0 ** (place - UNITS.index(unit))
    else:
        while amount >= 1024 and amount % 512 == 0 and place < len(UNITS) - 1:
            amount /= 1024
            place += 1
    return f"{amount:.{0 if amount.is_integer() else 2}f}{unit or UNITS[place]}"


def read_instant(text: str, now: float) -> float:
    """Reads a date, a time of today, or a form such as `now-2days`, in the local zone."""
    midnight = datetime.fromtimestamp(now).replace(hour=0, minute=0, second=0, microsecond=0)
    days = {"today": 0, "midnight": 0, "yesterday": -1, "tomorrow": 1, "noon": 0.5}.get(text.lower())
    if days is not None:
        return (midnight + timedelta(days)).timestamp()
    if found := re.fullmatch(r"now(?:([+-][0-9]{1,9}) ?([a-z]*))?", text.lower()):
        for unit, unit_s in _SECONDS_IN.items():
            if unit.startswith(found[2] or ""):
                return now + int(found[1] or 0) * unit_s
    on_today = f"{midnight:%Y-%m-%d}T{text}" if ":" in text else ""
    in_this_year = f"{text[:-2]}/{text[-2:]}/{midnight:%y}".replace("//", "/") if len(text) in (4, 5) else ""
    for candidate in (on_today, in_this_year, text):
        for form in (*_DATES, *_AMERICAN_DATES):
            try:
                return datetime.strptime(candidate, form).timestamp()
            except (ValueError, OverflowError):
                continue
    raise HarvesterError(f"Invalid time specification: {text}; write it like 2025-01-31T14:00 or now-2days")
