"""Installs on macOS, with launch daemons, and launch agents for each login."""

import os
import plistlib
import sys
import time
from functools import partial
from pathlib import Path

from harvester.config.agent import AgentSettings
from harvester_agent.install import program, state
from harvester_agent.install.service_manager import COMPANIONS, DAEMONS, Daemon, ServiceManager
from harvester_agent.install.steps import Step, call, is_written, remove, run

assert sys.platform != "win32"

import grp
import pwd

_ACCOUNTS = {"agent": "_harvester", "coordinator": "_harvester_pool"}
_IDS = {"agent": range(451, 500, 2), "coordinator": range(450, 500, 2)}
_EXIT_S = 20
"""This is about as long as macOS waits for a daemon when it shuts down."""


class Launchd(ServiceManager):
    def make_account(self, daemon: Daemon, agent: AgentSettings) -> list[Step]:
        steps = [] if _exists(_ACCOUNTS[daemon]) else _make_account(daemon, self.home(daemon))
        folder = self.layout.socket.parent
        if daemon == "agent" and (steps or not folder.exists()):
            steps += (
                Step(f"make {folder}", partial(folder.mkdir, 0o755, exist_ok=True)),
                *self.give(folder, daemon, agent),
            )
        return steps

    def give(self, folder: Path, daemon: Daemon, agent: AgentSettings) -> list[Step]:
        return [
            Step(f"give {folder} to {_ACCOUNTS[daemon]}", partial(state.hand_over, folder, _ACCOUNTS[daemon]))
        ]

    def stop(self, daemon: Daemon) -> list[Step]:
        service = f"{self._domain}/{self._plist(daemon).stem}"

        def wait() -> None:
            deadline = time.monotonic() + 2 * _EXIT_S
            while call("launchctl", "print", service, may_fail=True) and time.monotonic() < deadline:
                time.sleep(0.2)

        steps = [
            run("launchctl", "bootout", service, may_fail=True),
            Step(f"wait for {service} to end", wait),
        ]
        return steps if self._plist(daemon).exists() else []

    def start(self, daemon: Daemon, agent: AgentSettings) -> list[Step]:
        jobs = self._jobs(daemon, agent)
        steps = [self.files.write(self._plist(word), text) for word, text in jobs.items()]
        started: list[str] = [daemon] if self.for_everyone else list(jobs)
        return steps + [
            run("launchctl", "bootstrap", self._domain, self._plist(word), may_fail=word != daemon)
            for word in started
        ]

    def is_started(self, daemon: Daemon, agent: AgentSettings) -> bool:
        if not all(is_written(self._plist(word), text) for word, text in self._jobs(daemon, agent).items()):
            return False
        return call("launchctl", "print", f"{self._domain}/{self._plist(daemon).stem}", may_fail=True)

    def withdraw(self, daemon: Daemon) -> list[Step]:
        if daemon == "coordinator":
            return remove(self._plist(daemon))
        socket_folders = [self.layout.socket.parent] if self.for_everyone else []
        return remove(*map(self._plist, (daemon, *COMPANIONS)), *socket_folders)

    def remove_accounts(self, daemon: Daemon) -> list[Step]:
        kinds = ("Users", "Groups") if _exists(name := _ACCOUNTS[daemon]) else ()
        return [run("dscl", ".", "-delete", f"/{kind}/{name}") for kind in kinds]

    def where_is_the_log(self, daemon: Daemon) -> str:
        return str(self.home(daemon) / f"{daemon}.log")

    @property
    def _companions(self) -> list[str]:
        """Returns the commands for each login.

        A user's own agent runs inside the login, and needs no watcher.
        """
        return list(COMPANIONS) if self.for_everyone else ["tray"]

    @property
    def _domain(self) -> str:
        return "system" if self.for_everyone else f"gui/{os.getuid()}"

    def _plist(self, word: str) -> Path:
        library = Path("/Library") if self.for_everyone else Path.home() / "Library"
        return (
            library
            / ("LaunchDaemons" if self.for_everyone and word in DAEMONS else "LaunchAgents")
            / f"org.harvester.{word}.plist"
        )

    def _jobs(self, daemon: Daemon, agent: AgentSettings) -> dict[str, str]:
        """Maps the daemon and each of its companions to the text of its property list."""
        keys = {
            "EnvironmentVariables": {"HARVESTER_HOME": str(self.home(daemon))},
            "StandardErrorPath": self.where_is_the_log(daemon),
            "KeepAlive": True,
            "ExitTimeOut": _EXIT_S,
        } | ({"UserName": _ACCOUNTS[daemon]} if self.for_everyone else {})
        if daemon == "coordinator":
            return {daemon: self._describe(daemon, [], keys)}
        flags = [*self.agent_flags(), "--stop-within", f"{min(agent.stop_within, _EXIT_S - 2):g}s"]
        jobs: dict[str, str] = {daemon: self._describe(daemon, flags, keys)}
        for word in self._companions:
            keys = {"LimitLoadToSessionType": "Aqua", "KeepAlive": {"SuccessfulExit": False}}
            jobs[word] = self._describe(word, [], keys)
        return jobs

    def _describe(self, word: str, flags: list[str], keys: dict[str, object]) -> str:
        job = {
            "Label": self._plist(word).stem,
            "ProgramArguments": [str(program.command(self.layout.program)), word, *flags],
            "RunAtLoad": True,
            "ProcessType": "Interactive",  # Otherwise macOS would delay its timers, and so a freeze.
        }
        return plistlib.dumps(job | keys).decode()


def _exists(account: str) -> bool:
    return any(entry.pw_name == account for entry in pwd.getpwall())


def _make_account(daemon: Daemon, home: Path) -> list[Step]:
    taken = {*(entry.pw_uid for entry in pwd.getpwall()), *(entry.gr_gid for entry in grp.getgrall())}
    name = _ACCOUNTS[daemon]
    number = str(next(each for each in _IDS[daemon] if each not in taken))
    user = {
        "UniqueID": number,
        "PrimaryGroupID": number,
        "UserShell": "/usr/bin/false",
        "NFSHomeDirectory": str(home),
        "IsHidden": "1",
    }
    return [
        run("dscl", ".", "-create", f"/Groups/{name}", "PrimaryGroupID", number),
        *(run("dscl", ".", "-create", f"/Users/{name}", key, value) for key, value in user.items()),
    ]
