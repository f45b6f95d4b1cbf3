"""Writes an alert."""

from collections.abc import Iterator
from itertools import groupby

from harvester.formatting.text import some_of
from harvester.formatting.units import count
from harvester_coordinator.alerts.debouncing import News
from harvester_coordinator.storage.alert_record import (
    CHECK,
    FAILED_BACKUP,
    FAILED_UPGRADE,
    LOST,
    LOW_DISK,
    Trouble,
)

_NAMES_MAX = 50
_HEADINGS = {
    LOST: ("Lost, without a word of stopping or sleeping", "Back"),
    LOW_DISK: ("The coordinator's disk is running low", "The coordinator's disk has room again"),
    FAILED_BACKUP: ("The scheduled backup has failed, and the log says why", "No backup is failing now"),
    FAILED_UPGRADE: (
        "The upgrade has stopped, and `harvester upgrade status` says why it failed on",
        "No longer holding up an upgrade",
    ),
    f"{CHECK}disk": ("Low on disk space, or with another fault of a disk", "The disk is in order again"),
}
"""This has the words for a trouble's beginning, and for its end."""
_TITLES = {
    FAILED_UPGRADE: ("the upgrade has failed", "no upgrade is failing"),
    FAILED_BACKUP: ("the backup has failed", "no backup is failing"),
    LOW_DISK: ("the coordinator's disk is low", "the coordinator's disk has room"),
}
"""A title names these troubles, and counts the machines that have any other."""


def title(news: News, site: str) -> str:
    lost = {each.machine for each in news.begun if each.kind == LOST}
    failing = {each.machine for each in news.begun if each.kind.startswith(CHECK)}
    recovered = {each.machine for each in news.ended if each.kind not in _TITLES}
    groups = {"lost": lost, "failing": failing, "recovered": recovered}
    begun = {each.kind for each in news.begun}
    ended = {each.kind for each in news.ended} - begun
    parts = [beginning for kind, (beginning, _) in _TITLES.items() if kind in begun]
    parts += (f"{count(len(names), 'machine')} {word}" for word, names in groups.items() if names)
    parts += (end for kind, (_, end) in _TITLES.items() if kind in ended)
    return f"Harvester ({site}): {', '.join(parts)}"


def lines(news: News) -> tuple[str, ...]:
    told = [f"{_headings(kind)[0]}: {names}" for kind, names in _by_kind(news.begun)]
    told += (f"{_headings(kind)[1]}: {names}" for kind, names in _by_kind(news.ended))
    if any(each.kind.startswith(CHECK) for each in news.begun):
        told.append("`harvester doctor NAME` gives the cause and the cure.")
    return tuple(told)


def _headings(kind: str) -> tuple[str, str]:
    check = kind.removeprefix(CHECK)
    return _HEADINGS.get(kind, (f"Failing the {check} check", f"Passing the {check} check again"))


def _by_kind(troubles: list[Trouble]) -> Iterator[tuple[str, str]]:
    for kind, alike in groupby(troubles, key=lambda trouble: trouble.kind):
        yield kind, some_of([trouble.machine for trouble in alike], _NAMES_MAX)
