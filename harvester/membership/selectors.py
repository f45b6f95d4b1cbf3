"""Finds the machines that a word stands for. A selector is a machine's name, a label, or a pattern."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Protocol, TypeVar

from harvester.errors import HarvesterError, RequestError
from harvester.formatting.text import NAME_LENGTH_MAX, check_name, clip, some_of, suggestion

_LABEL = re.compile(rf"\w[\w.=:-]{{0,{NAME_LENGTH_MAX - 1}}}")


class Labelled(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def labels(self) -> tuple[str, ...]: ...


_Machine = TypeVar("_Machine", bound=Labelled)


def check_label(label: str) -> str:
    if not _LABEL.fullmatch(label):
        raise HarvesterError(
            f"{clip(label, 80)!r} cannot be a label; "
            f"use 1 to {NAME_LENGTH_MAX} letters, digits and any of _ . = : -, as in room-12"
        )
    return label


def check_selector(selector: str) -> str:
    return selector if selector == "*" else check_name(selector)


def selectors_in(text: str) -> tuple[str, ...]:
    """Reads a list of selectors that commas divide."""
    return tuple(map(check_selector, filter(None, map(str.strip, text.split(",")))))


def matching(selector: str, machines: Sequence[_Machine]) -> list[_Machine]:
    """Reads the selector as a name if it is one, else as a label, and else as a shell's pattern of names."""
    return (
        [machine for machine in machines if machine.name == selector]
        or [machine for machine in machines if selector in machine.labels]
        or [machine for machine in machines if fnmatchcase(machine.name, selector)]
    )


def select(selectors: Iterable[str], machines: Sequence[_Machine]) -> list[_Machine]:
    """Returns the machines that any selector matches, each once. It is an error if one matches none."""
    selected: list[_Machine] = []
    for selector in selectors:
        if not (found := matching(selector, machines)):
            raise RequestError(_why_none(selector, machines))
        selected += found
    return list(dict.fromkeys(selected))


def _why_none(selector: str, machines: Sequence[Labelled]) -> str:
    if not machines:
        return f"there is no machine {selector!r}; no agent has joined yet"
    if not set(selector).isdisjoint("*?["):
        return f"no machine matches {selector!r}; there are {some_of([each.name for each in machines])}"
    known = {word for machine in machines for word in (machine.name, *machine.labels)}
    return f"there is no machine {selector!r}, nor such a label; {suggestion(selector, known)}"
