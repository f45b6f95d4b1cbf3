"""Parses the values of settings. Each parser raises `HarvesterError` for bad text."""

import math
import os
import re
from collections.abc import Callable, Collection
from pathlib import Path

from harvester.errors import HarvesterError
from harvester.formatting.text import check_name, suggestion
from harvester.formatting.units import parse_duration, parse_size


def one_of(kind: str, names: Collection[str]) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if (name := text.strip().lower()) not in names:
            raise HarvesterError(f"there is no {kind} {text!r}; {suggestion(name, names)}")
        return name

    return parse


def threshold(text: str) -> float:
    if not re.fullmatch(r"\d{1,9}(\.\d*)?|\.\d+", text.strip(), re.ASCII):
        raise HarvesterError(f"{text!r} is not a number from 0 up, such as 1.5")
    return float(text)


def percentage(text: str) -> float:
    if not (match := re.fullmatch(r"(\d{1,3}) ?%|0", text.strip(), re.ASCII)) or int(match[1] or 0) > 100:
        raise HarvesterError(f"{text!r} is not a share from 0% to 100%; write it with its % sign")
    return int(match[1] or 0) / 100


def names_in(text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(check_name, filter(None, map(str.strip, text.split(","))))))


def words(text: str) -> tuple[str, ...]:
    return tuple(text.replace(",", " ").split())


def full_path(text: str) -> Path:
    path = Path(os.path.expanduser(text))  # `Path.expanduser` would raise for an unknown `~user`.
    if not path.is_absolute() or ".." in path.parts or path == Path("/"):
        raise HarvesterError(f"{text!r} is not the full path of a folder below /")
    return path


def url(text: str) -> str:
    if not text.startswith(("https://", "http://", "file://")):
        raise HarvesterError(f"{text!r} is not a URL that starts with https://, http:// or file://")
    return text


def switch(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise HarvesterError(f"{text!r} is neither true nor false")
    return text.lower() == "true"


def whole_number(text: str) -> int:
    if not (text.isdecimal() and len(text) < 7 and int(text) > 0):
        raise HarvesterError(f"{text!r} is not a whole number from 1 to 999999")
    return int(text)


def positive_number(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not number > 0:
        raise HarvesterError(f"{text!r} is not a number above 0, such as 0.5")
    return number


def period(text: str) -> float:
    if (seconds := parse_duration(text)) < 0.5:
        raise HarvesterError(f"{text!r} is under the minimum of 500ms")
    return seconds


def period_or_never(text: str) -> float:
    return math.inf if text.strip().lower() in ("never", "off", "0") else period(text)


def rate(text: str) -> int:
    return 0 if text.strip() == "0" else parse_size(text.strip().removesuffix("/s"))
