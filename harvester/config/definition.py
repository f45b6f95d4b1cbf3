"""Describes one setting: its name, parser, default and help, and how far a coordinator may change it."""

from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple


class Bound(Enum):
    """A bound on a central setting that differs from one machine to the next."""

    OWN = auto()
    """This is the value in the machine's own settings."""
    USUAL = auto()
    """This is the amount that the machine would lend if nothing were set."""


class Central(NamedTuple):
    """The range within which a coordinator may set one of an agent's settings."""

    least: str | Bound | None = None
    most: str | Bound | None = None
    lower_lends_more: bool = False


class Setting(NamedTuple):
    name: str
    parse: Callable[[str], object]
    default: str | None
    metavar: str | None
    """This is None for a switch."""
    help: str
    central: Central | None = None
    """Unless an agent's setting has this, it can be changed only at the machine."""

    @property
    def key(self) -> str:
        return self.name.replace("-", "_")
