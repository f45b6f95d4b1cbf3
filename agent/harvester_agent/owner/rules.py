"""Keeps the owner's rules.

Each is also a setting, and where the admin has set it the owner may only lend less.
"""

import threading
from pathlib import Path
from typing import NamedTuple

import psutil
from msgspec import Struct
from msgspec.structs import replace

from harvester.config.agent import AgentSettings
from harvester.config.hours import Hours
from harvester.config.settings import SETTINGS
from harvester.errors import HarvesterError
from harvester.formatting.text import suggestion
from harvester.formatting.units import format_size
from harvester.host.versioned_file import NewerFormat, VersionedFile
from harvester.ipc.limits import AdminLimits
from harvester.model.views import RulesView
from harvester_agent.core.policy import AgentPolicy
from harvester_agent.metrics.load import usable_cores

NAMES = ("hours", "on-battery", "cpus", "memory", "busy-programs", "keep-awake")
_DESKTOPS_SHARE = 0.75
_SERVERS_SHARE = 0.9
"""By default a desktop and a server lend these shares of their memory. The rest is the owner's reserve."""
_MEMORY_BYTES_MIN = 64 << 20
_PARSERS = {setting.name: setting.parse for setting in SETTINGS["agent"] if setting.name in NAMES}


class _Record(Struct):
    rules: dict[str, str]


class Amounts(NamedTuple):
    cpus: int
    memory: int


def usual_amounts(*, dedicated: bool) -> Amounts:
    """Returns what this machine lends if nothing is set."""
    share = _SERVERS_SHARE if dedicated else _DESKTOPS_SHARE
    return Amounts(len(usable_cores()), int(psutil.virtual_memory().total * share))


class OwnerRules:
    """Combines the admin's settings with the owner's stored choices.

    A choice beyond a limit is refused. A stored one may still be beyond it, if the admin has lowered the
    limit since, so the rules in force are always the stricter of the two.
    """

    def __init__(self, folder: Path, settings: AgentSettings) -> None:
        self.cpus = len(usable_cores())
        """The machine has this many cpus that guests can use."""
        self.memory_bytes = psutil.virtual_memory().total
        self.settings = settings
        """These are the admin's settings, without the owner's choices."""
        self.limits = _limits_in(settings)
        self.damage = ""
        """This says why the stored choices cannot be read, if they cannot."""
        self._adopting = threading.Lock()
        self._file = VersionedFile(folder / "rules.json", _Record)
        self._logins_choices: dict[str, str] = {}
        self._adopt({})
        try:
            if stored := self._file.read():
                self._adopt(stored.rules)
        except NewerFormat:
            raise
        except HarvesterError as error:
            self.damage = str(error)

    def use_settings(self, settings: AgentSettings) -> None:
        """Takes on new settings of the admin's. The owner's choices stay."""
        with self._adopting:
            self.settings = settings
            self.limits = _limits_in(settings)
            self._adopt(self._stored)

    @property
    def hours(self) -> tuple[Hours, ...]:
        """The machine lends at the times that all of these allow."""
        return self.settings.hours, self._owners_hours

    def lends_at(self, weekday: int, minute: int) -> bool:
        return all(each.allow(weekday, minute) for each in self.hours)

    def choose(self, name: str, value: str) -> None:
        self._keep(self._stored | {self.check(name, value): value})

    def overlay(self, choices: dict[str, str]) -> None:
        """Puts the choices of a shared desktop's logins in force, over those that are stored here."""
        with self._adopting:
            self._logins_choices = choices
            self._adopt(self._stored)

    def check(self, name: str, value: str) -> str:
        """Refuses a choice that cannot be met, and otherwise returns the usual spelling of its name."""
        name = name.replace("_", "-")
        wanted = self._with({name: value})
        if name == "cpus" and (wanted.cpus or 0) > self.cpus:
            raise HarvesterError(f"cpus: this machine has only {self.cpus} that guests can use")
        if name == "memory" and not _MEMORY_BYTES_MIN <= (wanted.memory or 0) <= self.memory_bytes:
            least = format_size(_MEMORY_BYTES_MIN)
            most = format_size(min(self.memory_bytes, self.limits.memory_bytes or self.memory_bytes))
            raise HarvesterError(f"memory: give {least} to {most}; to lend nothing, pause")
        if limit := _limits_exceeded(wanted, self.limits).get(name):
            raise HarvesterError(
                f"{name}: the admin's limit is {limit}; lend no more than that, or have the admin change it"
            )
        return name

    def reset(self) -> None:
        self._keep({})

    def _keep(self, choices: dict[str, str]) -> None:
        self._file.write(_Record(choices))
        with self._adopting:
            self._adopt(choices)
        self.damage = ""

    def _adopt(self, stored: dict[str, str]) -> None:
        """Puts these choices in force, as far as the limits allow."""
        choices = stored | self._logins_choices
        wanted = self._with(choices)
        overruled = set(_limits_exceeded(wanted, self.limits)) - {"hours"}
        if "hours" in choices and self.settings.hours.are_within(wanted.hours):
            overruled.add("hours")
        in_force = {name: text for name, text in choices.items() if name not in overruled}
        rules = self._with(in_force)
        self._stored = stored
        self._owners_hours = rules.hours
        self.chosen = tuple(in_force)
        self.view = self._view_of(rules)

    def _view_of(self, rules: AgentSettings) -> RulesView:
        memory_bytes = rules.memory or usual_amounts(dedicated=rules.dedicated).memory
        return RulesView(
            hours=_describe_hours(rules.hours, self.limits),
            on_battery=rules.on_battery or rules.dedicated,
            cpus=rules.cpus or self.cpus,
            memory_bytes=int(min(memory_bytes, self.memory_bytes * _SERVERS_SHARE)),
            busy_programs=tuple(dict.fromkeys((*self.limits.busy_programs, *(rules.busy_programs or ())))),
            keep_awake=rules.keep_awake is not False,
        )

    def _with(self, choices: dict[str, str]) -> AgentSettings:
        parsed = {}
        for name, text in choices.items():
            if name not in NAMES:
                raise HarvesterError(f"there is no rule {name!r}; {suggestion(name, NAMES)}")
            try:
                parsed[name.replace("-", "_")] = _PARSERS[name](text)
            except HarvesterError as error:
                raise HarvesterError(f"{name}: {error}") from None
        return replace(self.settings, **parsed)


def _limits_in(settings: AgentSettings) -> AdminLimits:
    return AdminLimits(
        hours=settings.hours.text,
        cpus=settings.cpus,
        memory_bytes=settings.memory,
        allows_battery=settings.on_battery is not False,
        allows_keep_awake=settings.keep_awake is not False,
        busy_programs=settings.busy_programs or (),
    )


def _limits_exceeded(wanted: AgentSettings, limits: AdminLimits) -> dict[str, str]:
    """Maps each rule by which `wanted` would lend too much to the admin's limit for it."""
    exceeded = {}
    if not limits.allows_hours(wanted.hours):
        exceeded["hours"] = limits.hours
    if limits.cpus and (wanted.cpus or 0) > limits.cpus:
        exceeded["cpus"] = str(limits.cpus)
    if limits.memory_bytes and (wanted.memory or 0) > limits.memory_bytes:
        exceeded["memory"] = format_size(limits.memory_bytes)
    if wanted.on_battery and not limits.allows_battery:
        exceeded["on-battery"] = "false"
    if wanted.keep_awake and not limits.allows_keep_awake:
        exceeded["keep-awake"] = "false"
    return exceeded


def _describe_hours(hours: Hours, limits: AdminLimits) -> str:
    return hours.text if limits.allows_hours(hours) else f"{hours.text}, but only within {limits.hours}"


def policy_of(settings: AgentSettings, barred: str = "") -> AgentPolicy:
    """Returns the settings that the core decides by."""
    return AgentPolicy(
        idle_after_s=settings.idle_after,
        max_load=settings.max_load,
        save_after_s=settings.save_after,
        save_limit_s=settings.save_limit,
        grace_s=settings.grace,
        processes_max=settings.max_processes,
        disk_bytes_max=settings.max_disk,
        stop_within_s=settings.stop_within,
        sleep_after_s=settings.sleep_after,
        precopy_bytes_per_s=settings.precopy_rate,
        barred=barred,
    )
