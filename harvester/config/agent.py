"""Defines the agent's settings."""

import os
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from harvester.config.definition import Bound, Central, Setting
from harvester.config.hours import ALWAYS, Hours
from harvester.config.parsers import (
    full_path,
    names_in,
    one_of,
    period,
    positive_number,
    rate,
    switch,
    url,
    whole_number,
)
from harvester.config.presets import PRESET
from harvester.errors import HarvesterError
from harvester.formatting.text import check_name, suggestion
from harvester.formatting.units import parse_duration, parse_size

DESKTOP_SENSORS = ("x11", "x11-poll", "gnome", "wayland", "windows", "macos")
SENSORS = ("auto", *DESKTOP_SENSORS, "tty", "logins")
ISOLATIONS = ("auto", "bubblewrap", "account", "landlock", "none")


class SharedFolder(NamedTuple):
    path: Path
    writable: bool

    @property
    def is_usable(self) -> bool:
        rights = os.R_OK | os.X_OK | (os.W_OK if self.writable else 0)
        return os.path.isdir(self.path) and os.access(self.path, rights)

    def __str__(self) -> str:
        return f"{self.path}:rw" if self.writable else str(self.path)


class AgentSettings(Struct, frozen=True):
    preset: str
    name: str | None
    cpus: int | None
    memory: int | None
    idle_after: float
    max_load: float
    save_after: float
    save_limit: float
    precopy_rate: int
    grace: float
    stop_within: float
    sensors: tuple[str, ...]
    socket: Path | None
    hours: Hours
    on_battery: bool | None
    busy_programs: tuple[str, ...] | None
    keep_awake: bool | None
    sleep_after: float
    dedicated: bool
    shared_desktop: bool
    isolation: str
    guest_account: str
    allow_root_guests: bool
    allow_network: bool
    allow_host_network: bool
    no_gangs: bool
    share: tuple[SharedFolder, ...] | None
    max_processes: int
    max_disk: int
    reserve_disk: int
    cache_size: int
    cache_folder: Path | None
    package_index: str | None
    python_mirror: str | None
    conda_mirror: str | None


def _shares(text: str) -> tuple[SharedFolder, ...]:
    shares = []
    for word in filter(None, map(str.strip, text.split(","))):
        path = full_path(word[:-3] if word.endswith((":rw", ":ro")) else word)
        shares.append(SharedFolder(path, word.endswith(":rw")))
    return tuple(shares)


def _sensors(text: str) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(name.strip().lower() for name in text.split(",")))
    for name in names:
        if name not in SENSORS:
            raise HarvesterError(f"there is no sensor {name!r}; {suggestion(name, SENSORS)}")
    return names


def _programs(text: str) -> tuple[str, ...]:
    for name in (names := names_in(text)):
        if "/" in name or "\\" in name:
            raise HarvesterError(f"{name!r} is a path; give only the program's name")
    return names


AGENT_SETTINGS = (
    PRESET,
    Setting("name", check_name, None, "NAME", "This machine's name in the pool."),
    Setting(
        "cpus", whole_number, None, "N", "How many cpus to lend. Default: all.", Central(most=Bound.USUAL)
    ),
    Setting(
        "memory",
        parse_size,
        None,
        "SIZE",
        "How much to lend. Default: 75%, or 90% if dedicated.",
        Central(least="64M", most=Bound.USUAL),
    ),
    Setting(
        "idle-after",
        parse_duration,
        "2m",
        "DURATION",
        "Quiet time before guests may run.",
        Central(least="10s", lower_lends_more=True),
    ),
    Setting(
        "max-load",
        positive_number,
        "0.75",
        "CORES",
        "Other work above this counts as the owner.",
        Central(most="0.9"),
    ),
    Setting(
        "save-after",
        parse_duration,
        "2s",
        "DURATION",
        "Wait between freezing and saving.",
        Central(least="1s", most="1m", lower_lends_more=True),
    ),
    Setting(
        "save-limit",
        parse_duration,
        "30s",
        "DURATION",
        "Running time that saving may take.",
        Central(most="2m"),
    ),
    Setting(
        "precopy-rate",
        rate,
        "50M",
        "SIZE",
        "Bytes a second to pre-copy while the owner is here. 0 forbids it.",
        Central(most="100M"),
    ),
    Setting(
        "grace",
        parse_duration,
        "10m",
        "DURATION",
        "How long a frozen guest may wait.",
        Central(most="30m"),
    ),
    Setting("stop-within", period, "75s", "DURATION", "The time that the system allows for stopping."),
    Setting("sensors", _sensors, "auto", "LIST", f"Any of {', '.join(SENSORS)}."),
    Setting("socket", full_path, None, "PATH", "A socket for every login's watcher and tray."),
    Setting(
        "hours", Hours.parse, ALWAYS, "HOURS", "When to lend: 'Mon-Fri 18:00-08:00, Sat-Sun'.", Central()
    ),
    Setting("on-battery", switch, None, None, "Lend while on battery too.", Central(most="false")),
    Setting("busy-programs", _programs, None, "LIST", "While one of these runs, the owner is here."),
    Setting(
        "keep-awake",
        switch,
        None,
        None,
        "Let guests keep the machine awake on mains. Default: yes.",
        Central(),
    ),
    Setting(
        "sleep-after",
        period,
        "5m",
        "DURATION",
        "Unused time before a woken machine sleeps again.",
        Central(least="1m"),
    ),
    Setting("dedicated", switch, "false", None, "A server with no owner to watch for."),
    Setting("shared-desktop", switch, "false", None, "A login's pause and rules end with that login."),
    Setting("isolation", one_of("level", ISOLATIONS), "auto", "LEVEL", f"One of {', '.join(ISOLATIONS)}."),
    Setting(
        "guest-account",
        check_name,
        "harvester-guest",
        "NAME",
        "The account that a root agent runs guests as.",
    ),
    Setting("allow-root-guests", switch, "false", None, "Run guests as root if no other account works."),
    Setting("allow-network", switch, "false", None, "Take jobs that ask for the network."),
    Setting(
        "allow-host-network",
        switch,
        "false",
        None,
        "Give those jobs this machine's network, loopback too, if they cannot have their own.",
    ),
    Setting(
        "no-gangs",
        switch,
        "false",
        None,
        "Take no rank of a parallel job, and no Dask worker.",
        Central(least=Bound.OWN, lower_lends_more=True),
    ),
    Setting("share", _shares, None, "LIST", "Folders that guests see in place: /data,/scratch:rw."),
    Setting(
        "max-processes",
        whole_number,
        "1024",
        "N",
        "The most processes that a guest may have.",
        Central(most=Bound.OWN),
    ),
    Setting(
        "max-disk",
        parse_size,
        "100G",
        "SIZE",
        "The most disk space that a guest may use.",
        Central(most=Bound.OWN),
    ),
    Setting(
        "reserve-disk",
        parse_size,
        "2G",
        "SIZE",
        "Free space that is kept for the owner.",
        Central(least=Bound.OWN, lower_lends_more=True),
    ),
    Setting(
        "cache-size",
        parse_size,
        "20G",
        "SIZE",
        "Disk space for cached environments, and as much for jobs' cached data.",
        Central(most="100G"),
    ),
    Setting(
        "cache-folder",
        full_path,
        None,
        "PATH",
        "Where environments go. Default: inside this member's folder.",
    ),
    Setting(
        "package-index",
        url,
        None,
        "URL",
        "Where packages come from. Default: as uv or pip is set up here.",
    ),
    Setting("python-mirror", url, None, "URL", "Where uv gets interpreters."),
    Setting("conda-mirror", url, None, "URL", "Where conda's channels are. Default: as .condarc says."),
)
