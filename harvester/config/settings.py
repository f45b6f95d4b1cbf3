"""Defines the daemons' settings. Each is a flag and a key in `config.toml`, and the flag wins."""

import math
import os
import re
from collections.abc import Callable, Collection, Mapping
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Struct

from harvester.config.config_file import ConfigFile, Keys, as_text
from harvester.config.database_url import DatabaseUrl
from harvester.config.hours import ALWAYS, Hours
from harvester.errors import HarvesterError
from harvester.formatting.text import check_name, suggestion
from harvester.formatting.units import parse_duration, parse_size
from harvester.model import MigrationMode
from harvester.protocol.address import DEFAULT_PORT, Address, Addresses

DESKTOP_SENSORS = ("x11", "x11-poll", "gnome", "wayland", "windows", "macos")
SENSORS = ("auto", *DESKTOP_SENSORS, "tty", "logins")
ISOLATIONS = ("auto", "bubblewrap", "account", "landlock", "none")
PRESETS: dict[str, dict[str, str]] = {
    "default": {},
    "v": {
        "initiative": "sender",
        "information": "on-demand",
        "location": "first",
        "selection": "cheapest",
        "migrate": "precopy",
    },
    "sprite": {"initiative": "none", "lend": "0%", "idle-after": "30s", "migrate": "disk"},
    "condor": {"information": "poll", "inform-every": "30s", "checkpoint-every": "10m", "migrate": "disk"},
}
"""Each preset replaces the defaults of some settings."""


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


class SharedFolder(NamedTuple):
    path: Path
    writable: bool

    @property
    def is_usable(self) -> bool:
        rights = os.R_OK | os.X_OK | (os.W_OK if self.writable else 0)
        return os.path.isdir(self.path) and os.access(self.path, rights)

    def __str__(self) -> str:
        return f"{self.path}:rw" if self.writable else str(self.path)


class CoordinatorSettings(Struct, frozen=True):
    preset: str
    listen: Address | None
    advertise: Addresses | None
    name: str | None
    lost_after: float
    keep_for: float
    keep_audit_for: float
    watts_per_cpu: float
    restart_limit: float
    quota: int
    database: DatabaseUrl | None
    data: Path | None
    backup_every: float | None
    backup_keep: int
    backup_folder: Path | None
    notify_allow: tuple[str, ...] | None
    mail_server: str | None
    alert: tuple[str, ...] | None
    wake: tuple[str, ...] | None
    transfer: str
    selection: str
    information: str
    location: str
    initiative: str
    send_above: float | None
    receive_below: float | None
    inform_every: float
    migrate: MigrationMode
    checkpoint_every: float | None
    lend: float
    lend_to: tuple[str, ...] | None
    gossip_every: float
    scheduler: str
    fair_share: str
    half_life: float
    preempt_after: float
    no_preemption: bool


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


def _one_of(kind: str, names: Collection[str]) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if (name := text.strip().lower()) not in names:
            raise HarvesterError(f"there is no {kind} {text!r}; {suggestion(name, names)}")
        return name

    return parse


def _way(text: str) -> MigrationMode:
    return MigrationMode(_one_of("way", [way.value for way in MigrationMode])(text))


def _policy(text: str) -> str:
    return check_name(text.strip())


def _threshold(text: str) -> float:
    if not re.fullmatch(r"\d{1,9}(\.\d*)?|\.\d+", text.strip(), re.ASCII):
        raise HarvesterError(f"{text!r} is not a number from 0 up, such as 1.5")
    return float(text)


def _percentage(text: str) -> float:
    if not (match := re.fullmatch(r"(\d{1,3}) ?%|0", text.strip(), re.ASCII)) or int(match[1] or 0) > 100:
        raise HarvesterError(f"{text!r} is not a share from 0% to 100%; write it with its % sign")
    return int(match[1] or 0) / 100


def names_in(text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(check_name, filter(None, map(str.strip, text.split(","))))))


def _selectors(text: str) -> tuple[str, ...]:
    return ("*",) if "*" in map(str.strip, text.split(",")) else names_in(text)


def _words(text: str) -> tuple[str, ...]:
    return tuple(text.replace(",", " ").split())


def _folder(text: str) -> Path:
    if not (path := Path(text).expanduser()).is_absolute() or ".." in path.parts or path == Path("/"):
        raise HarvesterError(f"{text!r} is not the full path of a folder below /")
    return path


def _shares(text: str) -> tuple[SharedFolder, ...]:
    shares = []
    for word in filter(None, map(str.strip, text.split(","))):
        path = _folder(word[:-3] if word.endswith((":rw", ":ro")) else word)
        shares.append(SharedFolder(path, word.endswith(":rw")))
    return tuple(shares)


def _url(text: str) -> str:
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
        cores = float(text)
    except ValueError:
        cores = math.nan
    if not cores > 0:
        raise HarvesterError(f"{text!r} is not a number above 0, such as 0.5")
    return cores


def period(text: str) -> float:
    if (seconds := parse_duration(text)) < 0.5:
        raise HarvesterError(f"{text!r} is under the minimum of 500ms")
    return seconds


def _period_or_never(text: str) -> float:
    return math.inf if text.strip().lower() in ("never", "off", "0") else period(text)


def _rate(text: str) -> int:
    return 0 if text.strip() == "0" else parse_size(text.strip().removesuffix("/s"))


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


_PRESET = Setting("preset", _one_of("preset", PRESETS), "default", "NAME", f"One of {', '.join(PRESETS)}.")
SHARING = (
    Setting("transfer", _policy, "queue", "POLICY", "When work leaves: queue, load or relative."),
    Setting("selection", _policy, "waiting", "POLICY", "Which task goes: waiting or cheapest."),
    Setting(
        "information",
        _policy,
        "on-change",
        "POLICY",
        "How sites learn loads: on-change, periodic, poll or on-demand.",
    ),
    Setting(
        "location",
        _policy,
        "forecast",
        "POLICY",
        "Where a task goes: forecast, first, random, least-loaded or best-fit.",
    ),
    Setting(
        "initiative",
        _one_of("initiative", ("symmetric", "sender", "receiver", "none")),
        "symmetric",
        "WHO",
        "Who starts a transfer: symmetric, sender, receiver or none.",
    ),
    Setting("send-above", _threshold, None, "N", "The transfer policy's high threshold."),
    Setting("receive-below", _threshold, None, "N", "The transfer policy's low threshold."),
    Setting("inform-every", period, "10s", "DURATION", "The time between pushes, polls, or repeated offers."),
    Setting("migrate", _way, "auto", "WAY", "How a job moves unless it says: auto, disk or precopy."),
    Setting("checkpoint-every", parse_duration, None, "DURATION", "How often a job is saved unless it says."),
    Setting("lend", _percentage, "100%", "SHARE", "Most of this site's cpus that other sites may have."),
    Setting("lend-to", names_in, None, "LIST", "The coordinators that may borrow. Default: all."),
    Setting("gossip-every", period, "1s", "DURATION", "The length of a round of gossip."),
)
SCHEDULERS = ("default", "fcfs", "easy", "lookahead")
SCHEDULING = (
    Setting(
        "scheduler",
        _one_of("scheduler", SCHEDULERS),
        "default",
        "NAME",
        "The order of starting jobs: default, fcfs, easy or lookahead.",
    ),
    Setting(
        "fair-share",
        _one_of("way", ("drf", "max-min", "fifo")),
        "drf",
        "WAY",
        "How users share: drf, max-min or fifo.",
    ),
    Setting("half-life", period, "1d", "DURATION", "How fast past usage stops counting against a user."),
    Setting(
        "preempt-after",
        parse_duration,
        "2h",
        "DURATION",
        "How long a job that cannot be saved runs before it may be preempted.",
    ),
    Setting("no-preemption", switch, "false", None, "Stop no job for another user's share."),
)
NOTICES = (
    Setting(
        "notify-allow",
        _words,
        None,
        "LIST",
        "Where --notify may send: https://hooks.lab.org,mailto:*@lab.org. Default: nowhere.",
    ),
    Setting("mail-server", str.strip, None, "URL", "Mail goes by this: mailtos://HOST?from=ADDRESS."),
    Setting("alert", _words, None, "LIST", "Where to tell of lost or failing machines, and of low disks."),
)
STORAGE = (
    Setting(
        "database",
        DatabaseUrl.parse,
        None,
        "URL",
        "Keep the records in PostgreSQL: postgresql://USER@HOST/DATABASE. Default: as last time, or SQLite.",
    ),
    Setting(
        "data",
        _folder,
        None,
        "DIR",
        "Where jobs' files and output are kept. Default: as last time, or inside this member's folder.",
    ),
    Setting(
        "backup-every",
        _period_or_never,
        None,
        "DURATION",
        "The time between backups, or never. Default: 1d with SQLite, and never with PostgreSQL.",
    ),
    Setting("backup-keep", whole_number, "7", "N", "How many backups are kept."),
    Setting(
        "backup-folder",
        _folder,
        None,
        "DIR",
        "Where backups go, best on another disk. Default: inside this member's folder.",
    ),
)
WAKE = Setting(
    "wake", _selectors, None, "LIST", "Machines that waiting jobs may wake: names, patterns, labels, or '*'."
)
TABLES = ("groups", "users", "queues", "resources", "modules")
"""The coordinator reads these tables of `config.toml` itself."""

SETTINGS = {
    "coordinator": (
        _PRESET,
        Setting(
            "listen",
            Address.parse,
            None,
            "HOST:PORT",
            f"Where to listen. Default: as last time, or 0.0.0.0:{DEFAULT_PORT}.",
        ),
        Setting("advertise", Addresses.parse, None, "HOST:PORT,...", "The addresses that members call."),
        Setting(
            "name",
            check_name,
            None,
            "NAME",
            "This site's name. Default: as it joined, or admin for the founder.",
        ),
        Setting("lost-after", period, "2m", "DURATION", "Silence after which a machine loses its jobs."),
        Setting("keep-for", period, "7d", "DURATION", "How long a finished job and its files are kept."),
        Setting("keep-audit-for", period, "730d", "DURATION", "How long `audit` and `history` reach back."),
        Setting(
            "watts-per-cpu",
            positive_number,
            "10",
            "WATTS",
            "What `report` assumes that a busy cpu draws, where energy is not measured.",
        ),
        Setting(
            "restart-limit",
            parse_duration,
            "30m",
            "DURATION",
            "The most work to redo after a bad checkpoint, without asking the job's user.",
        ),
        Setting("quota", parse_size, "100G", "SIZE", "How much each user may store."),
        *STORAGE,
        WAKE,
        *NOTICES,
        *SHARING,
        *SCHEDULING,
    ),
    "agent": (
        _PRESET,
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
            _rate,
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
        Setting("socket", _folder, None, "PATH", "A socket for every login's watcher and tray."),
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
        Setting(
            "isolation", _one_of("level", ISOLATIONS), "auto", "LEVEL", f"One of {', '.join(ISOLATIONS)}."
        ),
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
            _folder,
            None,
            "PATH",
            "Where environments go. Default: inside this member's folder.",
        ),
        Setting(
            "package-index",
            _url,
            None,
            "URL",
            "Where packages come from. Default: as uv or pip is set up here.",
        ),
        Setting("python-mirror", _url, None, "URL", "Where uv gets interpreters."),
        Setting("conda-mirror", _url, None, "URL", "Where conda's channels are. Default: as .condarc says."),
    ),
}


def resolve(daemon: str, flags: Mapping[str, object], file: Path | None) -> dict[str, Any]:
    """Returns every setting of a daemon, parsed, under its name with underscores."""
    return resolve_in(daemon, flags, ConfigFile(file))


def resolve_in(daemon: str, flags: Mapping[str, object], file: ConfigFile) -> dict[str, Any]:
    written = _written(file, daemon)
    values: dict[str, Any] = {}
    for setting in SETTINGS[daemon]:
        key = setting.key
        if flags.get(key) not in (None, ()):
            try:
                values[key] = setting.parse(as_text(flags[key]))
            except HarvesterError as error:
                raise HarvesterError(f"--{setting.name}: {error}") from None
        elif setting.name in written:
            values[key] = file.parse(written[setting.name], setting.parse)
        else:
            default = PRESETS[values.get("preset", "default")].get(setting.name, setting.default)
            values[key] = None if default is None else setting.parse(default)
    return values


def given_names(daemon: str, flags: Mapping[str, object], file: ConfigFile) -> set[str]:
    """Returns the names of the settings that a flag or the file gives."""
    flagged = (each.name for each in SETTINGS[daemon] if flags.get(each.key) not in (None, ()))
    return {*flagged, *_written(file, daemon)}


def _written(file: ConfigFile, daemon: str) -> dict[str, Keys]:
    """Finds the settings that the file gives, at its top or in a table with the daemon's name."""
    tables = [name for name in SETTINGS if isinstance(file.document.get(name), dict)]
    under = {name: file.keys((name,), [each.name for each in SETTINGS[name]]) for name in tables}
    every = [each.name for group in SETTINGS.values() for each in group]
    return file.keys((), every, apart_from=(*tables, *TABLES)) | under.get(daemon, {})
