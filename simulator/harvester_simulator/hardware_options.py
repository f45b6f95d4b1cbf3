"""Defines the options of `harvester simulate` that give sizes and speeds."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

import click

from harvester.cli.options import Parsed
from harvester.errors import HarvesterError
from harvester.formatting.units import parse_size
from harvester_simulator.bandwidth import GIGABIT, Hardware

_Command = TypeVar("_Command", bound=Callable[..., Any])

HARDWARE_FLAGS = ("--link", "--desktop-link", "--disk", "--job-memory", "--job-changes")
_BITS = re.compile(r"(\d{1,9}(?:\.\d{1,9})?) ?([kmg])bit", re.IGNORECASE)
_SHARE_OF_A_GIGABIT = {"k": 1e-6, "m": 1e-3, "g": 1.0}
_FIELDS = ("link_bytes_per_s", "desktop_link_bytes_per_s", "disk_bytes_per_s", "memory_bytes")


def _rate(text: str) -> float:
    text = text.strip().removesuffix("/s")
    if bits := _BITS.fullmatch(text):
        return float(bits[1]) * _SHARE_OF_A_GIGABIT[bits[2].lower()] * GIGABIT
    try:
        return 0 if text == "0" else parse_size(text)
    except HarvesterError:
        raise HarvesterError(f"{text!r} is not a rate; write bytes a second like 400M, or 1Gbit") from None


def _speed(text: str) -> float:
    if (speed := _rate(text)) < 1024:
        raise HarvesterError(f"{text!r} is too slow to simulate; give at least 1K")
    return speed


def _rates(text: str) -> list[float]:
    return sorted(set(map(_rate, text.split(","))))


def _memory(text: str) -> int:
    if (size := parse_size(text)) < 1024:
        raise HarvesterError(f"{text!r} is too little for a job; give at least 1K")
    return size


_SPEED = Parsed("rate", _speed)
_OPTIONS = (
    click.option("--link", "link_bytes_per_s", type=_SPEED, help="A coordinator's link. Default: 1Gbit."),
    click.option(
        "--desktop-link", "desktop_link_bytes_per_s", type=_SPEED, help="Each machine's link. Default: 1Gbit."
    ),
    click.option(
        "--disk", "disk_bytes_per_s", type=_SPEED, help="Bytes a second of each disk. Default: 400M."
    ),
    click.option(
        "--job-memory", "memory_bytes", type=Parsed("size", _memory), help="A job's memory. Default: 4G."
    ),
    click.option(
        "--job-changes",
        type=Parsed("rate,...", _rates),
        help="Bytes of its memory that a job changes in a second. Default: 256K.",
    ),
)


def hardware_options(command: _Command) -> _Command:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def take_hardware(options: dict[str, Any]) -> list[Hardware]:
    """Removes these options' values. Returns one model for each rate of change, or none if none was given."""
    given = {name: value for name in _FIELDS if (value := options.pop(name)) is not None}
    if rates := options.pop("job_changes"):
        return [Hardware(**given, change_bytes_per_s=rate) for rate in rates]
    return [Hardware(**given)] if given else []
