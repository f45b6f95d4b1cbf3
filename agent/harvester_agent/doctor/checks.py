"""Holds the checks, each of whose failures comes with its cure. They run in the agent, where there is one."""

import shutil
import sys
import time
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from harvester.config.agent import AgentSettings
from harvester.errors import HarvesterError, RequestError, WrongKey
from harvester.formatting.redaction import redact
from harvester.formatting.units import format_duration, format_size
from harvester.membership.connect import connect
from harvester.membership.member import MemberFolder
from harvester.model import PYTHON_INDEX, Availability
from harvester.model.views import Finding, StatusView
from harvester.protocol import messages
from harvester.version import __version__
from harvester_agent import clock
from harvester_agent.core.sensor_events import SILENCE_S, SensorHealth
from harvester_agent.isolation import detect
from harvester_agent.metrics import disk_space
from harvester_agent.metrics.gpus import Gpus
from harvester_agent.owner.rules import OwnerRules
from harvester_agent.runner import workspace
from harvester_agent.sensors.manager import SensorManager

_SKEW_S_MAX = 60.0
_WEAKNESSES = {
    "landlock": "a guest can reach a login's bus and X server, and change the modes of the agent's files",
    "none": "a guest can reach all that the agent's account can",
}


def agent(view: StatusView) -> Finding:
    """Reports the agent's state. One that would take no guest even after the owner has left is a warning."""
    lends = view.state in (Availability.AVAILABLE, Availability.OWNER)
    return Finding("agent", True, f"{view.name}: {view.state} ({view.reason})", is_warning=not lends)


def lending(owner_rules: OwnerRules, *, is_drained: bool) -> list[Finding]:
    """Returns what keeps guests away for good, though the machine's state may show only its owner."""
    findings = []
    if owner_rules.damage:
        detail = "the owner's rules cannot be read, so no guest is taken"
        findings.append(Finding("rules", False, detail, "run `harvester rules --reset` at the machine"))
    if is_drained:
        detail = "the admin has drained this machine, so no guest is taken"
        findings.append(Finding("lending", True, detail, is_warning=True))
    return findings


def sensors(sensor_manager: SensorManager, *, in_detail: bool) -> list[Finding]:
    """Checks the sensors. Their own words may say who is logged in, so those are given only `in_detail`."""
    failures = []
    for health in sensor_manager.health():
        if why := _trouble(health):
            told = why if in_detail else "it fails; root or the login at the screen is told how"
            failures.append(Finding("sensors", False, f"{health.name}: {told}", _sensor_cure(health)))
    return failures or [
        Finding("sensors", True, ", ".join(sensor_manager.working()) or "none, as it is dedicated")
    ]


def isolation(level: str, settings: AgentSettings) -> Finding:
    """Checks the level of isolation.

    A weak one fails, unless the admin has named it, which makes it a warning.
    """
    if not (weakness := _WEAKNESSES.get(level)):
        return Finding("isolation", True, level)
    if settings.isolation == level:
        return Finding("isolation", True, f"{level}, as the admin chose: {weakness}", is_warning=True)
    outcome = "no guest is taken" if detect.is_exposed(level, settings) else weakness
    if sys.platform != "linux":
        cure = detect.CURE
    elif shutil.which("bwrap"):
        cure = f"bubblewrap is blocked; run `harvester install` as root, or accept with --isolation {level}"
    else:
        cure = f"install bubblewrap and restart the agent, or accept with --isolation {level}"
    return Finding("isolation", False, f"{level} is the best that works here, so {outcome}", cure)


def saving(why_processes_are_not_saved: str) -> list[Finding]:
    if not why_processes_are_not_saved:
        return []
    detail = f"only some Python scripts move from here by themselves: {why_processes_are_not_saved}"
    return [Finding("saving", True, detail, is_warning=True)]


def network(settings: AgentSettings, *, is_offered: bool) -> list[Finding]:
    if is_offered or not settings.allow_network:
        return []
    detail = "guests cannot have a network of their own, so no job that needs the network is taken"
    cure = (
        "install slirp4netns, let the agent's account open /dev/net/tun, and run `harvester install`; "
        "or accept the risk with --allow-host-network"
    )
    return [Finding("network", False, detail, cure)]


def sources(troubles: Mapping[str, str]) -> list[Finding]:
    """Reports the sources of packages that are out of reach. Jobs still run, so each is only a warning."""
    findings = [] if PYTHON_INDEX in troubles else [Finding("index", True, "packages can be fetched")]
    for kind, trouble in troubles.items():
        row, name = ("index", "package index") if kind == PYTHON_INDEX else (kind, f"{kind} channel")
        detail = f"it cannot reach its {name}, so jobs' packages travel through the pool: {redact(trouble)}"
        findings.append(Finding(row, True, detail, is_warning=True))
    return findings


def gpus(found: Gpus) -> list[Finding]:
    if not found.trouble:
        return []
    cure = "have `nvidia-smi` and `nvidia-modprobe -u -c 0` work for root, and start the agent again"
    return [Finding("gpus", False, f"none is lent, because {found.trouble}", cure)]


def connection(folder: MemberFolder, name: str | None = None) -> list[Finding]:
    """Checks the connection to the coordinator, and this machine's clock against that one's.

    An agent gives its `name`, which may differ from the one that it joined with.
    """
    if not folder.has_joined:
        cure = (
            "get a token with `harvester invite`, and run `harvester install TOKEN` or `harvester join TOKEN`"
        )
        return [Finding("connection", False, "no pool is joined", cure)]
    try:
        membership = folder.membership()
        with connect(membership.endpoint) as channel:
            there = channel.call(messages.AskTime(), messages.Time)
    except HarvesterError as error:
        detail, _, advice = str(error).partition("; ")
        is_explained = advice and (isinstance(error, RequestError | WrongKey) or "coordinator" not in detail)
        cure = "start the coordinator and open its port; if it has moved, run `harvester repoint HOST:PORT`"
        return [Finding("connection", False, detail, advice if is_explained else cure)]
    versions = f"version {there.version}" + (
        f"; this is {__version__}" if there.version != __version__ else ""
    )
    skew_s = time.time() - there.wall_time
    apart = f"{format_duration(abs(skew_s))} {'ahead of' if skew_s > 0 else 'behind'} the coordinator's"
    cure = "turn on network time on both machines: the owner's hours and the end of a token go by the date"
    return [
        Finding(
            "connection",
            True,
            f"{name or membership.name} reaches {membership.endpoint.current_addresses()} ({versions})",
        ),
        Finding("clock", True, "agrees with the coordinator's")
        if abs(skew_s) <= _SKEW_S_MAX
        else Finding("clock", False, apart, cure),
    ]


def disk(folder: MemberFolder, settings: AgentSettings) -> list[Finding]:
    state = next(path for path in (folder.path, *folder.path.parents) if path.exists())
    failures = []
    for path in (workspace.ROOT, state):
        if _is_on_the_network(path, path.stat().st_dev):
            cure = (
                "use `harvester install`, or a HARVESTER_HOME on the local disk"
                if path == state
                else f"mount a local disk at {path}"
            )
            failures.append(Finding("disk", False, f"{path} is on a network file system", cure))
        elif disk_space.is_short(path, settings.reserve_disk):
            failures.append(
                Finding("disk", False, _room_in(path), "free some space there, or lower reserve-disk")
            )
    for share in (share for share in settings.share or () if not share.is_usable):
        cure = "make it, or open it to the agent's account; then start the agent again"
        failures.append(Finding("disk", False, f"the share {share} is missing or closed", cure))
    return failures or [Finding("disk", True, _room_in(workspace.ROOT))]


@cache
def _is_on_the_network(path: Path, device: int) -> bool:
    """Lists the mounts again only when the folder has come to be on another device."""
    return disk_space.is_on_the_network(path)


def _room_in(path: Path) -> str:
    return f"{format_size(shutil.disk_usage(path).free)} free in {path}"


def _trouble(health: SensorHealth) -> str | None:
    is_silent = health.heard_at is None or clock.now() > health.heard_at + SILENCE_S
    return health.trouble or ("it has stopped answering" if is_silent else None)


def _sensor_cure(health: SensorHealth) -> str:
    trouble = health.trouble or ""
    if "no watcher" in trouble:
        return "log out and in again; a desktop with no XDG autostart must run `harvester watch` as it starts"
    if "no protocol" in trouble:
        return "use GNOME, X11, or a compositor with ext_idle_notifier_v1"
    return (
        "start it inside the graphical login, or set sensors to auto; if the desktop has hung, log in again"
    )
