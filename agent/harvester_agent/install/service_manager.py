"""Defines what an installation needs from the system that starts its daemons."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Literal

from harvester.config.agent import AgentSettings
from harvester.errors import HarvesterError
from harvester.host.paths import InstallPaths
from harvester_agent.install import program
from harvester_agent.install.steps import Files, Step, remove

Daemon = Literal["agent", "coordinator"]
DAEMONS: tuple[Daemon, Daemon] = ("coordinator", "agent")
COMPANIONS = {"watch": "Tells Harvester when you are here", "tray": "Shows what Harvester is doing"}
"""These commands start with each graphical login."""


class ServiceManager(ABC):
    """Plans steps for systemd, launchd or the Task Scheduler.

    Its methods return steps, and change nothing.
    """

    def __init__(self, layout: InstallPaths, *, for_everyone: bool, shares_home: bool = False) -> None:
        self.layout = layout
        self.for_everyone = for_everyone
        self.shares_home = shares_home
        self.files = Files(layout.program)

    def home(self, daemon: Daemon) -> Path:
        return self.layout.agent if daemon == "agent" else self.layout.coordinator

    def agent_flags(self) -> list[str]:
        return ["--socket", str(self.layout.socket)] if self.for_everyone else []

    @abstractmethod
    def make_account(self, daemon: Daemon, agent: AgentSettings) -> list[Step]:
        """Plans the daemon's account. Only an installation for everyone has accounts."""

    @abstractmethod
    def give(self, folder: Path, daemon: Daemon, agent: AgentSettings) -> list[Step]:
        """Plans giving a folder to the daemon's account."""

    @abstractmethod
    def stop(self, daemon: Daemon) -> list[Step]:
        """Plans stopping a daemon. An agent's guests are saved first."""

    @abstractmethod
    def start(self, daemon: Daemon, agent: AgentSettings) -> list[Step]:
        """Plans starting a daemon now, and at every boot or login. An agent's companions are started too."""

    @abstractmethod
    def is_started(self, daemon: Daemon, agent: AgentSettings) -> bool:
        """Says whether the service is defined as `start` would define it, and runs if it should."""

    @abstractmethod
    def withdraw(self, daemon: Daemon) -> list[Step]:
        """Undoes `start`, once it has been stopped."""

    @abstractmethod
    def remove_accounts(self, daemon: Daemon) -> list[Step]: ...

    @abstractmethod
    def where_is_the_log(self, daemon: Daemon) -> str: ...

    def prepare_sandbox(self) -> list[Step]:
        """Plans what the system still lacks before it lets the agent sandbox its guests."""
        return []

    def choose_isolation(self, agent: AgentSettings, *, is_prepared: bool) -> AgentSettings:
        """Returns the settings that the service runs with, which may replace an `isolation` of auto."""
        return agent

    def let_coordinator_write(self, folders: list[Path], *, again: bool) -> list[Step]:
        """Plans opening these folders, and no others, to a service that the system confines to its own."""
        return []

    def update_desktop_files(self) -> list[Step]:
        """Plans the missing or outdated files that go with an agent and need no restart of it."""
        return []

    def set_up_upgrades(self, keys: tuple[bytes, ...] | None, *, has_new_program: bool) -> list[Step]:
        """Plans that the agent takes releases signed with these keys. None leaves the keys as they are."""
        if keys:
            raise HarvesterError(
                "--allow-upgrades needs Linux with systemd; here, run `harvester install` from a newer copy"
            )
        return []

    def remove_upgrades(self) -> list[Step]:
        return []

    @property
    def can_start_now(self) -> bool:
        return True

    def is_turned_off(self, daemon: Daemon) -> bool:
        """Returns whether somebody has disabled the daemon since it was installed.

        An upgrade leaves it so.
        """
        return False

    def offer_commands(self) -> list[Step]:
        return [
            step for link, target in self._command_links().items() for step in self.files.link(link, target)
        ]

    def remove_program(self) -> list[Step]:
        links = (
            link
            for link, target in self._command_links().items()
            if link.is_symlink() and link.readlink() == target
        )
        return remove(*links, program.staging_folder(self.layout.program), self.layout.program)

    def _command_links(self) -> dict[Path, Path]:
        folder = Path("/usr/local/bin") if self.for_everyone else Path.home() / ".local/bin"
        names = () if self.shares_home else program.COMMANDS
        return {folder / name: program.command(self.layout.program, name) for name in names}
