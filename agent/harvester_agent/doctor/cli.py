"""Defines `harvester doctor`."""

import os
import sys
import tempfile
from pathlib import Path

import click
from msgspec.structs import asdict

from harvester.cli.machines import SELECTOR, SELECTOR_METAVAR, matched
from harvester.cli.options import json_option
from harvester.client import checkups
from harvester.config import settings
from harvester.config.agent import AgentSettings
from harvester.errors import HarvesterError
from harvester.host import paths
from harvester.host.terminal import print_json, print_line
from harvester.ipc import messages
from harvester.ipc.client import ask_agent
from harvester.membership import enrolment
from harvester.membership.member import MemberFolder
from harvester.model import Role
from harvester.model.views import Finding


@click.command()
@click.argument("selector", type=SELECTOR, required=False, metavar=f"[{SELECTOR_METAVAR}]")
@json_option
def doctor(selector: str | None, as_json: bool) -> int:
    """Check this machine or others of the pool, and give the cure for whatever is wrong."""
    findings = _ask_the_pool(selector, as_json) if selector else _check_here(as_json)
    return 0 if all(finding.ok for finding in findings) else 1


def _check_here(as_json: bool) -> list[Finding]:
    findings = _examine()
    if as_json:
        print_json(findings)
    else:
        _print(findings)
    return findings


def _ask_the_pool(selector: str, as_json: bool) -> list[Finding]:
    folder = MemberFolder.for_commands(as_admin=True)
    enrolment.require_admin(folder.membership())
    by_machine = checkups.examine(folder, matched(folder, selector))
    if as_json:
        print_json([{"machine": name, **asdict(each)} for name in by_machine for each in by_machine[name]])
    else:
        for number, findings in enumerate(by_machine.values()):
            if number:
                print_line("")
            _print(findings)
    return [finding for findings in by_machine.values() for finding in findings]


def _print(findings: list[Finding]) -> None:
    for finding in findings:
        print_line(f"{_label(finding):4}  {finding.check:10}  {finding.detail}")
        if finding.cure:
            print_line(f"{'':16}  cure: {finding.cure}")


def _label(finding: Finding) -> str:
    if not finding.ok:
        return "FAIL"
    return "warn" if finding.is_warning else "ok"


def _examine() -> list[Finding]:
    from harvester_agent.doctor import checks

    try:
        view = ask_agent(messages.GetStatus(), messages.Status).view
        findings = ask_agent(messages.RunChecks(), messages.Findings).findings
    except HarvesterError as error:
        return _without_an_agent(str(error).partition("; ")[0])
    return [checks.agent(view), *findings, _tray()]


def _without_an_agent(why: str) -> list[Finding]:
    """Runs the checks of the sandbox and the sensors in this process, since no agent is there to ask."""
    from harvester.sandbox import bundle
    from harvester_agent.doctor import checks
    from harvester_agent.environments import source_monitor
    from harvester_agent.environments.cache import EnvironmentCache
    from harvester_agent.runner import host_config
    from harvester_agent.sensors.manager import SensorManager

    folder = MemberFolder.for_commands()
    cure = "run `harvester install TOKEN`, or `harvester agent` once joined"
    installed = next((layout for layout in paths.installations() if layout.agent.exists()), None)
    if installed and not paths.chosen_member_folder():
        journal = f"journalctl {'' if installed == paths.for_everyone() else '--user '}-t harvester-agent"
        log = f"`{journal}`" if sys.platform == "linux" else f"agent.log in {installed.agent}"
        if not os.access(installed.agent, os.R_OK):
            return [
                Finding("agent", False, why, f"run this as root to find the cause, or see {log}"),
                _tray(),
            ]
        folder = MemberFolder(installed.agent)
        cure = f"mend what else fails, or see {log}; then `harvester install`"
    elif folder.has_joined and folder.membership().role is not Role.AGENT:
        return checks.connection(folder)  # This machine does not lend.
    agent = Finding("agent", False, why, cure)
    try:
        chosen = AgentSettings(**settings.resolve("agent", {}, folder.path / "config.toml"))
    except HarvesterError as error:
        return [
            agent,
            Finding("settings", False, str(error), "correct that file"),
            *checks.connection(folder),
        ]
    sensor_manager = SensorManager(
        () if chosen.dedicated else chosen.sensors, chosen.idle_after, lambda _: None
    )
    with tempfile.TemporaryDirectory() as scratch:
        try:
            found, why_not = host_config.find_isolation(chosen, (), bundle.install(Path(scratch, "runtime")))
            sandbox = [checks.isolation(found.level, chosen), *checks.saving(why_not)]
        except HarvesterError as error:
            sandbox = [Finding("isolation", False, str(error), "set isolation to auto")]
        troubles = source_monitor.find_troubles(EnvironmentCache(Path(scratch, "cache"), chosen))
    return [
        agent,
        *checks.sensors(sensor_manager, in_detail=True),
        *sandbox,
        *checks.connection(folder, chosen.name),
        *checks.sources(troubles),
        *checks.disk(folder, chosen),
        _tray(),
    ]


def _tray() -> Finding:
    if not paths.has_display():
        return Finding("tray", True, "not checked, as this login has no display")
    start = "start `harvester tray`; once installed, it starts with each login"
    if sys.platform != "linux":
        import psutil

        commands = (process.info["cmdline"] or () for process in psutil.process_iter(["cmdline"]))
        is_running = any(
            "tray" in words[-1:] and "harvester" in " ".join(words).lower() for words in commands
        )
        return (
            Finding("tray", True, "running") if is_running else Finding("tray", False, "not running", start)
        )
    from harvester.host import dbus

    try:
        with dbus.connect("SESSION") as bus:
            has_panel, has_tray = (
                dbus.call(bus, dbus.BUS, "NameHasOwner", "s", name)
                for name in (dbus.PANEL.name, dbus.TRAY_NAME)
            )
    except OSError as error:
        return Finding("tray", False, str(error), "start the desktop under dbus-run-session")
    if not has_panel:
        cure = "add a status tray to the panel; GNOME needs its AppIndicator extension"
        return Finding("tray", False, "no panel here shows status icons", cure)
    return (
        Finding("tray", True, "shown in the panel")
        if has_tray
        else Finding("tray", False, "not running", start)
    )
