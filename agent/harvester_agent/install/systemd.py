"""Installing on Linux: systemd services, and XDG autostart entries for each login."""

import os
import shlex
import shutil
import sys
from functools import cached_property, partial
from pathlib import Path

import platformdirs

from harvester import system
from harvester.errors import HarvesterError
from harvester.settings import AgentSettings
from harvester_agent.install import program, state, units
from harvester_agent.install.manager import COMPANIONS, Daemon, Manager
from harvester_agent.install.steps import Step, call, remove, run

assert sys.platform == "linux"

import pwd

_ACCOUNTS = {"agent": "harvester", "coordinator": "harvester-pool"}
_MARK = "Harvester service"
"""In the description of each account that we made, so that no other is used or removed."""
_POLKIT_RULE = Path("/etc/polkit-1/rules.d/60-harvester.rules")
_SWAY_SNIPPET = Path("/etc/sway/config.d/harvester.conf")


class Systemd(Manager):
    @cached_property
    def can_start_now(self) -> bool:
        """Not while an image is being prepared, nor for a user who has no systemd running."""
        if self.for_everyone:
            return os.path.isdir("/run/systemd/system")
        return bool(shutil.which("systemctl")) and call(*self._systemctl, "show-environment", may_fail=True)

    def make_account(self, daemon: Daemon, agent: AgentSettings) -> list[Step]:
        if self._account(daemon, agent) == "root":
            return _make_account(agent.guest_account, Path("/nonexistent"))
        return _make_account(_ACCOUNTS[daemon], self.home(daemon))

    def give(self, folder: Path, daemon: Daemon, agent: AgentSettings) -> list[Step]:
        account = self._account(daemon, agent)
        return (
            [Step(f"give {folder} to {account}", partial(state.hand_over, folder, account))]
            if account
            else []
        )

    def is_turned_off(self, daemon: Daemon) -> bool:
        return (unit := self._unit(daemon)).exists() and not self._wish_for(unit).is_symlink()

    def stop(self, daemon: Daemon) -> list[Step]:
        unit = self._unit(daemon)
        return (
            [run(*self._systemctl, "stop", unit.name, may_fail=True)]
            if self.can_start_now and unit.exists()
            else []
        )

    def start(self, daemon: Daemon, agent: AgentSettings) -> list[Step]:
        command, unit = program.command(self.layout.program), self._unit(daemon)
        words = [str(command), daemon, *(self.agent_flags() if daemon == "agent" else ())]
        steps = [
            self.files.write(
                unit, units.service(daemon, words, self.home(daemon), self._account(daemon, agent), agent)
            ),
            *([] if self.is_turned_off(daemon) else self.files.link(self._wish_for(unit), unit)),
        ]
        if daemon == "agent":
            steps += (
                self.files.write(self._autostart(word), units.autostart(command, word, comment))
                for word, comment in COMPANIONS.items()
            )
        if daemon == "agent" and self.for_everyone:
            snippet = "".join(f"exec {shlex.quote(str(command))} {word}\n" for word in COMPANIONS)
            steps.append(self.files.write(unit.with_name(units.SLICE), units.SLICE_TEXT))
            optional = {_POLKIT_RULE: units.polkit_rule(_ACCOUNTS[daemon]), _SWAY_SNIPPET: snippet}
            steps += (
                self.files.write(path, text) for path, text in optional.items() if os.path.isdir(path.parent)
            )
        if self.can_start_now:
            steps.append(run(*self._systemctl, "daemon-reload"))
            steps += [] if self.is_turned_off(daemon) else [run(*self._systemctl, "start", unit.name)]
        return steps

    def withdraw(self, daemon: Daemon) -> list[Step]:
        unit = self._unit(daemon)
        paths, commands = [self._wish_for(unit), unit], [run(*self._systemctl, "daemon-reload")]
        if daemon == "agent":
            paths += map(self._autostart, COMPANIONS)
        if daemon == "agent" and self.for_everyone:
            paths += (unit.with_name(units.SLICE), _POLKIT_RULE, _SWAY_SNIPPET)
            commands.insert(0, run("systemctl", "stop", units.SLICE, may_fail=True))
        return steps + commands * self.can_start_now if (steps := remove(*paths)) else []

    def remove_accounts(self, daemon: Daemon) -> list[Step]:
        ours = (entry.pw_name for entry in pwd.getpwall() if entry.pw_gecos == _MARK and entry.pw_uid < 1000)
        return [
            run("/usr/sbin/userdel", name)
            for name in ours
            if (name == _ACCOUNTS["coordinator"]) == (daemon == "coordinator")
        ]

    def where_is_the_log(self, daemon: Daemon) -> str:
        return f"`journalctl {'' if self.for_everyone else '--user '}-t harvester-{daemon}`"

    @property
    def _systemctl(self) -> tuple[str, ...]:
        return ("systemctl",) if self.for_everyone else ("systemctl", "--user")

    def _account(self, daemon: Daemon, agent: AgentSettings) -> str | None:
        if not self.for_everyone:
            return None
        return "root" if daemon == "agent" and agent.isolation == "account" else _ACCOUNTS[daemon]

    def _name(self, word: str) -> str:
        """In a home that machines share, each has files of its own."""
        return f"harvester-{word}" + (f"-{system.machine_id()[:8]}" if self.shares_home else "")

    def _unit(self, daemon: Daemon) -> Path:
        folder = (
            Path("/etc/systemd/system")
            if self.for_everyone
            else platformdirs.user_config_path() / "systemd/user"
        )
        return folder / f"{self._name(daemon)}.service"

    def _wish_for(self, unit: Path) -> Path:
        return unit.parent / f"{units.target(for_everyone=self.for_everyone)}.wants" / unit.name

    def _autostart(self, word: str) -> Path:
        folder = Path("/etc/xdg") if self.for_everyone else platformdirs.user_config_path()
        return folder / "autostart" / f"{self._name(word)}.desktop"


def _make_account(name: str, home: Path) -> list[Step]:
    try:
        entry = pwd.getpwnam(name)
    except KeyError:
        flags = (
            "--system",
            "--user-group",
            "--no-create-home",
            "--shell",
            "/usr/sbin/nologin",
            "--comment",
            _MARK,
        )
        return [run("/usr/sbin/useradd", *flags, "--home-dir", home, "--", name)]
    if entry.pw_gecos != _MARK and name in _ACCOUNTS.values():
        raise HarvesterError(
            f"there is already an account called {name}, and it is not Harvester's; rename it"
        )
    return []
