"""Holds what the levels on Linux have in common: the guests' account, and a network of their own."""

import logging
import stat
import sys
from collections.abc import Sequence
from pathlib import Path

from harvester_agent.isolation import network
from harvester_agent.isolation.sandbox import Isolation, LaunchCommand, SandboxSpec

assert sys.platform == "linux"

from harvester_agent.isolation.account import GuestAccount

_log = logging.getLogger(__name__)


class LinuxIsolation(Isolation):
    """By itself this is the level `none` of a root agent, whose guests only change their account."""

    def __init__(
        self, account: GuestAccount | None, slirp4netns: str | None = None, *, can_mount: bool = True
    ) -> None:
        """Without an account, guests run as the agent does. Some containers and services cannot mount."""
        self.network_exposes = "" if slirp4netns else "this machine's loopback services and X server"
        self._account = account
        self._slirp4netns = slirp4netns
        self._can_mount = can_mount

    @property
    def lack(self) -> str:
        return super().lack if self._can_mount else "without namespaces"

    def give(self, folder: Path) -> None:
        if self._account:
            self._account.give(folder)

    def admit(self, share: Path, *, writable: bool) -> None:
        if self._account:
            try:
                self._account.admit(share, writable=writable)
            except OSError as error:
                _log.warning(
                    "guests run as %s; open %s to that account: %s", self._account.name, share, error
                )

    def confine(
        self, sandbox: SandboxSpec, command: Sequence[str], environment: dict[str, str]
    ) -> LaunchCommand:
        return self._start(sandbox, command, environment)

    def _start(
        self,
        sandbox: SandboxSpec,
        command: Sequence[str],
        environment: dict[str, str],
        *,
        programs: Sequence[Path] = (),
        hidden: Sequence[Path] = (),
    ) -> LaunchCommand:
        """Plans a start in which the account reaches the mounts and `programs`, and `hidden` looks empty."""
        launch_command = LaunchCommand(command, environment, sandbox.folder.source)
        if sandbox.network and self._slirp4netns:
            launch_command.network = network.plan(self._slirp4netns, sandbox.listening)
        if account := self._account:
            launch_command.account = account.user, account.group
            mounts = (*sandbox.mounts, sandbox.folder)
            for mount in mounts:
                if mount.is_its_own and mount.writable:
                    account.give(mount.source)
            if self._can_mount:
                launch_command.mounts = account.mounts_to_reach(
                    (*programs, *(mount.source for mount in mounts)), hidden
                )
            else:
                let_through(sandbox.folder.source.parent)
        return launch_command


def let_through(folder: Path) -> None:
    """Lets other accounts reach what lies in a folder, if they know its name."""
    folder.chmod(stat.S_IMODE(folder.stat().st_mode) | stat.S_IXOTH)
