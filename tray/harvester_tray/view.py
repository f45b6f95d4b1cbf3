"""Turns the agent's status into the tray's icon and menu.

This module is pure, so every desktop's back end draws the same thing. Its words address the owner as "you".
"""

from collections.abc import Iterable, Sequence
from datetime import datetime, time, timedelta
from enum import StrEnum
from textwrap import wrap
from typing import Literal, NamedTuple

from msgspec import Struct

from harvester.config.hours import ALWAYS, Hours
from harvester.formatting.text import clip, printable
from harvester.formatting.units import count, format_size
from harvester.ipc import messages
from harvester.model import Availability, State
from harvester.model.views import GuestView

_WIDTH = 52
_LINES_MAX = 4
_JOBS_LISTED = 6
_MORNING = time(8)
_ABOUT = "Harvester runs your lab's computing jobs here while you are away, and stops them when you return."
_HOURS = {
    ALWAYS: "Any time",
    "18:00-08:00, Sat-Sun": "Evenings and weekends",
    "22:00-06:00": "Nights, 22:00 to 06:00",
    "Sat-Sun": "Weekends",
}
_JOB_STATES = {State.QUEUED: "arriving", State.SUSPENDED: "frozen", State.MOVING: "leaving"}


class Icon(StrEnum):
    """The five states that the icon shows. Each value is the state's name in the menu."""

    AVAILABLE = "Available"
    RUNNING = "Running jobs"
    OWNER = "You are here"
    PAUSED = "Paused"
    DISCONNECTED = "Disconnected"


class PauseUntilTomorrow(Struct, frozen=True):
    """A pause that ends tomorrow morning. Its length is worked out when the owner clicks."""

    def request(self, now: datetime) -> messages.Pause:
        morning = datetime.combine(now.date() + timedelta(days=1), _MORNING)
        return messages.Pause(morning.timestamp() - now.timestamp())


Command = messages.ToAgent | PauseUntilTomorrow


class Item(NamedTuple):
    """One line of the menu.

    An item with neither a command nor children is only text. An item with no label is a dividing line.
    """

    label: str = ""
    command: Command | None = None
    mark: Literal["check", "radio"] | None = None
    is_marked: bool = False
    children: "tuple[Item, ...]" = ()


class View(NamedTuple):
    """Everything that the tray shows at one moment."""

    icon: Icon
    reason: str
    menu: tuple[Item, ...]


def without_agent(trouble: str) -> View:
    return View(
        Icon.DISCONNECTED,
        printable(trouble),
        (Item(Icon.DISCONNECTED), *_text(trouble), Item(), *_text(_ABOUT)),
    )


def of(status: messages.Status, programs: Sequence[str] = (), complaint: str = "") -> View:
    """Returns the view for a status.

    The owner can mark any of `programs` as one that makes the desktop busy. `complaint` says why the last
    click failed.
    """
    view = status.view
    icon = _icon(status)
    reason = view.connection if icon is Icon.DISCONNECTED else view.reason
    menu = (
        Item(f"{printable(view.name)}: {icon}"),
        *_text(reason),
        *_text(view.connection if not view.connected and icon is not Icon.DISCONNECTED else ""),
        *_guests(view.guests),
        Item(f"You have lent {view.hours_given:,.1f} cpu hours"),
        *_text(complaint and f"Not done: {complaint}"),
        Item(),
        Item("Pause for an hour", messages.Pause(3600)),
        Item("Pause until tomorrow", PauseUntilTomorrow()),
        Item("Pause until resumed", messages.Pause(None)),
        Item("Resume", messages.Resume() if status.is_paused else None),
        Item("Send the jobs away now", messages.Clear() if view.guests else None),
        Item(),
        Item("Your rules", children=_rules(status, programs)),
        Item(),
        *_text(_ABOUT),
    )
    return View(icon, printable(reason), menu)


def _icon(status: messages.Status) -> Icon:
    """Chooses the icon. The state of this machine matters more than the state of its connection."""
    view = status.view
    if view.state is Availability.PAUSED:
        return Icon.PAUSED
    if view.state is not Availability.OWNER and any(
        guest.state is not State.SUSPENDED for guest in view.guests
    ):
        return Icon.RUNNING
    if not view.connected or view.state.is_away:
        return Icon.DISCONNECTED
    if view.state is Availability.DRAINING:
        return Icon.PAUSED
    return Icon.OWNER if view.state is Availability.OWNER else Icon.AVAILABLE


def _text(sentence: str) -> list[Item]:
    return [
        Item(line)
        for line in wrap(printable(sentence[:1].upper() + sentence[1:]), _WIDTH, max_lines=_LINES_MAX)
    ]


def _guests(guests: Sequence[GuestView]) -> list[Item]:
    lines = [
        f"{clip(guest.user, 16)}: {clip(guest.name, 24)} ({_JOB_STATES.get(guest.state, guest.state)})"
        for guest in guests[:_JOBS_LISTED]
    ]
    if others := guests[_JOBS_LISTED:]:
        lines.append(
            clip(f"and {len(others)} more, of {', '.join(sorted({guest.user for guest in others}))}", _WIDTH)
        )
    return [Item(printable(line)) for line in lines or ["No jobs are on your desktop"]]


def _rules(status: messages.Status, programs: Sequence[str]) -> tuple[Item, ...]:
    """Returns the menu of rules. A choice that the admin's limits forbid cannot be clicked."""
    rules = status.view.rules
    battery = _switch("Never on battery", "on-battery", rules.on_battery, is_marked=not rules.on_battery)
    awake = _switch("Jobs may keep it awake", "keep-awake", rules.keep_awake, is_marked=rules.keep_awake)
    return (
        _hours(status),
        _cores(status),
        _memory(status),
        _busy_programs(status, programs),
        battery if status.limits.allows_battery else battery._replace(command=None),
        awake if status.limits.allows_keep_awake else awake._replace(command=None),
        Item(),
        Item("Back to the lab's settings", messages.ResetRules() if status.chosen_rules else None),
    )


def _hours(status: messages.Status) -> Item:
    present = status.view.rules.hours
    allowed = [text for text in _HOURS if status.limits.allows_hours(Hours.parse(text))]
    offered = dict.fromkeys((status.limits.hours, *allowed))
    choice = _choice("Hours to lend", "hours", ((text, _HOURS.get(text, text)) for text in offered), present)
    if present in offered:
        return choice
    return choice._replace(children=(*choice.children, Item(present, None, "radio", is_marked=True)))


def _cores(status: messages.Status) -> Item:
    present = status.view.rules.cpus
    most = min(status.cpus, status.limits.cpus or status.cpus)
    offered = sorted({present, *(max(1, most * quarters // 4) for quarters in (1, 2, 3, 4))})
    return _choice(
        "Cores to lend", "cpus", ((str(each), count(each, "core")) for each in offered), str(present)
    )


def _memory(status: messages.Status) -> Item:
    present = status.view.rules.memory_bytes
    sizes = {int(status.memory_bytes * share) for share in (0.125, 0.25, 0.5, 0.75)}
    if limit := status.limits.memory_bytes:
        sizes = {min(size, limit) for size in sizes}
    options = ((f"{size}B", format_size(size)) for size in sorted({present, *sizes}))
    return _choice("Memory to lend", "memory", options, f"{present}B")


def _busy_programs(status: messages.Status, programs: Sequence[str]) -> Item:
    busy = set(status.view.rules.busy_programs)
    admins = set(status.limits.busy_programs)
    items = []
    for name in sorted({*busy, *programs}, key=str.casefold):
        toggle = messages.SetRule("busy-programs", ",".join(sorted((busy - admins) ^ {name})))
        items.append(Item(printable(name), None if name in admins else toggle, "check", name in busy))
    return Item("Never while you run", children=tuple(items))


def _choice(label: str, rule: str, options: Iterable[tuple[str, str]], present: str) -> Item:
    items = (
        Item(shown, messages.SetRule(rule, value), "radio", value == present) for value, shown in options
    )
    return Item(label, children=tuple(items))


def _switch(label: str, rule: str, is_on: bool, *, is_marked: bool) -> Item:
    return Item(label, messages.SetRule(rule, str(not is_on).lower()), "check", is_marked)
