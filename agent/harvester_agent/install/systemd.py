"""Installs on Linux, with systemd services, and XDG autostart entries for each login."""

import os
import shlex
import shutil
import subprocess
import sys
from functools import cached_property, partial
from pathlib import Path

import platformdirs
from msgspec.structs import replace

from harvester.config.agent import AgentSettings
from harvester.errors import HarvesterError
from harvester.host import paths
from harvester_agent.install import program, state, units
from harvester_agent.install.service_manager import COMPANIONS, Daemon, ServiceManager
from harvester_agent.install.steps import Step, call, is_written, remove, run
from harvester_agent.install.updater_units import UpdaterUnits

assert sys.platform == "linux"

import pwd

from harvester_agent.install import apparmor

_ACCOUNTS = {"agent": "harvester", "coordinator": "harvester-pool"}
_MARK = "Harvester service"
"""This is in the description of each account that we made, so that no other is used or removed."""
_POLKIT_RULE = Path("/etc/polkit-1/rules.d/60-harvester.rules")
_SWAY_SNIPPET = Path("/etc/sway/config.d/harvester.conf")
_SANDBOX_TRIAL = "--unshare-all --unshare-user --ro-bind / / --proc /proc --dev /dev /bin/true"


class Systemd(ServiceManager):
    @cached_property
    def can_start_now(self) -> bool:
        """This is false while an image is being prepared, and for a user who has no systemd running."""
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
        return (unit := self._unit(daemon)).exists() and not self._enabling_link(unit).is_symlink()

    def stop(self, daemon: Daemon) -> list[Step]:
        unit = self._unit(daemon)
        return (
            [run(*self._systemctl, "stop", unit.name, may_fail=True)]
            if self.can_start_now and unit.exists()
            else []
        )

    def start(self, daemon: Daemon, agent: AgentSettings) -> list[Step]:
        unit = self._unit(daemon)
        steps = [self.files.write(unit, self._unit_text(daemon, agent))]
        if not self.is_turned_off(daemon):
            steps += self.files.link(self._enabling_link(unit), unit)
        if self.can_start_now:
            steps.append(run(*self._systemctl, "daemon-reload"))
            steps += [] if self.is_turned_off(daemon) else [run(*self._systemctl, "start", unit.name)]
        return steps

    def is_started(self, daemon: Daemon, agent: AgentSettings) -> bool:
        unit = self._unit(daemon)
        if not is_written(unit, self._unit_text(daemon, agent)):
            return False
        should_run = self.can_start_now and not self.is_turned_off(daemon)
        return not should_run or call(*self._systemctl, "is-active", unit.name, may_fail=True)

    def let_coordinator_write(self, folders: list[Path], *, again: bool) -> list[Step]:
        file = self._folders_drop_in
        if not self.for_everyone or not (folders or file.exists() or again):
            return []
        if not folders:
            return [Step(f"remove {file}", partial(file.unlink, missing_ok=True))]
        text = units.coordinators_folders(folders)
        return [self.files.write(file, text)] if again else self.files.update(file, text)

    def update_desktop_files(self) -> list[Step]:
        command = program.command(self.layout.program)
        steps = []
        for word, comment in COMPANIONS.items():
            steps += self.files.update(self._autostart(word), units.autostart(command, word, comment))
        if not self.for_everyone:
            return steps
        snippet = "".join(f"exec {shlex.quote(str(command))} {word}\n" for word in COMPANIONS)
        for path, text in ((_POLKIT_RULE, units.polkit_rule(_ACCOUNTS["agent"])), (_SWAY_SNIPPET, snippet)):
            if os.path.isdir(path.parent):
                steps += self.files.update(path, text)
        new_slice = self.files.update(self._unit("agent").with_name(units.SLICE), units.SLICE_TEXT)
        steps += new_slice
        if new_slice and self.can_start_now:
            steps.append(run(*self._systemctl, "daemon-reload"))
        return steps

    def prepare_sandbox(self) -> list[Step]:
        if not (self.for_everyone and apparmor.is_supported()):
            return []
        account = _ACCOUNTS["agent"]
        return _make_account(account, self.home("agent")) + apparmor.install(self.files, account)

    def choose_isolation(self, agent: AgentSettings, *, is_prepared: bool) -> AgentSettings:
        """Falls back to an account for guests if bubblewrap fails. The service then runs as root."""
        if not self.for_everyone or agent.isolation != "auto" or _bubblewrap_works():
            return agent
        awaits_profile = not is_prepared and apparmor.is_restricting() and shutil.which("bwrap")
        return agent if awaits_profile else replace(agent, isolation="account")

    def set_up_upgrades(self, keys: tuple[bytes, ...] | None, *, has_new_program: bool) -> list[Step]:
        self._updater.check_is_idle()
        return self._updater.update(keys, has_new_program=has_new_program)

    def remove_upgrades(self) -> list[Step]:
        return self._updater.withdraw()

    def withdraw(self, daemon: Daemon) -> list[Step]:
        unit = self._unit(daemon)
        paths = [self._enabling_link(unit), unit]
        commands = [run(*self._systemctl, "daemon-reload")]
        if daemon == "coordinator":
            paths.append(self._folders_drop_in)
        if daemon == "agent":
            paths += map(self._autostart, COMPANIONS)
        if daemon == "agent" and self.for_everyone:
            paths += (unit.with_name(units.SLICE), _POLKIT_RULE, _SWAY_SNIPPET)
            commands.insert(0, run("systemctl", "stop", units.SLICE, may_fail=True))
        steps = remove(*paths)
        if steps and self.can_start_now:
            steps += commands
        if daemon == "agent" and self.for_everyone:
            steps += apparmor.uninstall()
        return steps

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
    def _updater(self) -> UpdaterUnits:
        unit = self._unit("agent")
        return UpdaterUnits(
            self.layout, self.files, unit, for_everyone=self.for_everyone, is_live=self.can_start_now
        )

    @property
    def _systemctl(self) -> tuple[str, ...]:
        return ("systemctl",) if self.for_everyone else ("systemctl", "--user")

    @property
    def _folders_drop_in(self) -> Path:
        return self._unit("coordinator").with_suffix(".service.d") / "folders.conf"

    def _unit_text(self, daemon: Daemon, agent: AgentSettings) -> str:
        words = ["/bin/sh", str(program.command(self.layout.program)), daemon]
        account = self._account(daemon, agent)
        if daemon == "agent":
            words += self.agent_flags()
        if account == "root":
            words += ("--isolation", "account")
        elif daemon == "agent" and self.for_everyone and apparmor.is_supported():
            words.insert(0, str(apparmor.LAUNCHER))
        return units.service(daemon, words, self.home(daemon), account, agent)

    def _account(self, daemon: Daemon, agent: AgentSettings) -> str | None:
        if not self.for_everyone:
            return None
        return "root" if daemon == "agent" and agent.isolation == "account" else _ACCOUNTS[daemon]

    def _name(self, word: str) -> str:
        """Returns the name of a unit or an entry. In a home that machines share, each machine has its own."""
        return f"harvester-{word}" + (f"-{paths.machine_id()[:8]}" if self.shares_home else "")

    def _unit(self, daemon: Daemon) -> Path:
        folder = (
            Path("/etc/systemd/system")
            if self.for_everyone
            else platformdirs.user_config_path() / "systemd/user"
        )
        return folder / f"{self._name(daemon)}.service"

    def _enabling_link(self, unit: Path) -> Path:
        return units.enabling_link(unit, for_everyone=self.for_everyone)

    def _autostart(self, word: str) -> Path:
        folder = Path("/etc/xdg") if self.for_everyone else platformdirs.user_config_path()
        return folder / "autostart" / f"{self._name(word)}.desktop"


def _bubblewrap_works() -> bool:
    """Tries bubblewrap as the service would run it: without root, and through the launcher if it exists."""
    if not (bubblewrap := shutil.which("bwrap")):
        return False
    command = [bubblewrap, *_SANDBOX_TRIAL.split()]
    user = group = program.NOBODY if os.geteuid() == 0 else None
    account = next((each for each in pwd.getpwall() if each.pw_name == _ACCOUNTS["agent"]), None)
    if user and account and apparmor.LAUNCHER.exists():
        command.insert(0, str(apparmor.LAUNCHER))
        user = account.pw_uid
        group = account.pw_gid
    try:
        trial = subprocess.run(
            command, user=user, group=group, cwd="/", stdin=subprocess.DEVNULL, capture_output=True
        )
    except OSError:
        return False
    return trial.returncode == 0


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
