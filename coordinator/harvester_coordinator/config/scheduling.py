"""Reads a site's groups, users, queues and resources from its `config.toml`."""

import shlex
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from harvester.config.config_file import ConfigFile, Keys
from harvester.config.coordinator import CoordinatorSettings
from harvester.config.parsers import names_in, period, positive_number, switch
from harvester.errors import HarvesterError
from harvester.formatting.text import check_name, suggestion
from harvester.formatting.units import parse_size
from harvester_coordinator.scheduling.config import Group, Queue, Resource, SchedulingConfig, User

_Kind = TypeVar("_Kind")
_Parsers = Mapping[str, Callable[[str], object]]
_DEPTH_MAX = 16


def _amount(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 8):
        raise HarvesterError(f"{text!r} is not a whole number from 0 to 9999999")
    return int(text)


def _priority(text: str) -> int:
    return -_amount(text[1:]) if text.startswith("-") else _amount(text)


def _weight(text: str) -> float:
    if not 1e-6 <= (weight := positive_number(text)) <= 1e6:
        raise HarvesterError(f"{text!r} is not a number from 0.000001 to 1000000")
    return weight


_LIMITS: _Parsers = {"weight": _weight, "max-cpus": _amount, "max-memory": parse_size, "max-gpus": _amount}
_GROUP: _Parsers = {**_LIMITS, "parent": check_name, "users": names_in}
_QUEUE: _Parsers = {
    **_LIMITS,
    "priority": _priority,
    "preempts": switch,
    "max-time": period,
    "starve-after": period,
    "groups": names_in,
    "machines": names_in,
}


def read(file: ConfigFile, settings: CoordinatorSettings) -> SchedulingConfig:
    config = SchedulingConfig(
        scheduler=settings.scheduler,
        fair_share=settings.fair_share,
        half_life_s=settings.half_life,
        preempt=not settings.no_preemption,
        preempt_after_s=settings.preempt_after,
        groups=_tables(file, "groups", _GROUP, Group),
        users=_tables(file, "users", _LIMITS, User),
        queues=_tables(file, "queues", _QUEUE, Queue),
        resources={name: _resource(file, name) for name in _names(file, "resources")},
    )
    _check_groups(file, config)
    _check_apart(file, "groups", "users", {name: group.users for name, group in config.groups.items()})
    _check_apart(file, "queues", "machines", {name: queue.machines for name, queue in config.queues.items()})
    return config


def _names(file: ConfigFile, kind: str) -> list[str]:
    for name in (names := list(file.table((kind,)))):
        try:
            check_name("all" if (kind, name) == ("users", "*") else name)
        except HarvesterError as error:
            raise file.complaint((kind, name), str(error)) from None
    return names


def _tables(file: ConfigFile, kind: str, parsers: _Parsers, make: Callable[..., _Kind]) -> dict[str, _Kind]:
    def values(table: Keys) -> dict[str, Any]:
        found = file.keys(table, parsers)
        return {name.replace("-", "_"): file.parse(keys, parsers[name]) for name, keys in found.items()}

    return {name: make(**values((kind, name))) for name in _names(file, kind)}


def _resource(file: ConfigFile, name: str) -> Resource:
    """Reads one resource. A bare number is its count."""
    if not isinstance(file.value(table := ("resources", name)), dict):
        return Resource(count=file.parse(table, _amount))
    found = file.keys(table, ("count", "command"))
    words = file.value((*table, "command"))
    try:
        command = tuple(map(str, words)) if isinstance(words, list) else tuple(shlex.split(str(words or "")))
    except ValueError as error:
        raise file.complaint(found["command"], str(error)) from None
    if not (command or "count" in found):
        raise file.complaint(table, "it needs a count, or a command that prints how many are free")
    return Resource(count=file.parse(found["count"], _amount) if "count" in found else None, command=command)


def _check_groups(file: ConfigFile, config: SchedulingConfig) -> None:
    mentions = [(("groups", name, "parent"), group.parent) for name, group in config.groups.items()]
    mentions += [
        (("queues", name, "groups"), each)
        for name, queue in config.queues.items()
        for each in queue.groups or ()
    ]
    for keys, name in mentions:
        if name is not None and name not in config.groups:
            hint = suggestion(name, config.groups) if config.groups else f"add a table [groups.{name}]"
            raise file.complaint(keys, f"there is no group {name!r}; {hint}")
    for name in config.groups:
        above: str | None = name
        for _ in range(_DEPTH_MAX):
            above = above and config.groups[above].parent
        if above:
            raise file.complaint(
                ("groups", name, "parent"), f"it leads round in a circle, or over {_DEPTH_MAX} deep"
            )


def _check_apart(file: ConfigFile, kind: str, key: str, members: Mapping[str, tuple[str, ...]]) -> None:
    owners: dict[str, str] = {}
    for name, names in members.items():
        for member in names:
            if owners.setdefault(member, name) != name:
                raise file.complaint((kind, name, key), f"{member} is already one of {owners[member]}'s")
