"""Lists the levels of isolation that Linux offers, best first, and the forms that each can take."""

import logging
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from harvester.errors import HarvesterError
from harvester.host.paths import SYSTEM_FOLDERS
from harvester_agent.isolation.sandbox import Isolation, home_folders
from harvester_agent.supervisor import restrictions

assert sys.platform == "linux"

from harvester_agent.isolation.account import GuestAccount
from harvester_agent.isolation.bubblewrap import Bubblewrap
from harvester_agent.isolation.fallbacks import AccountIsolation, Landlock
from harvester_agent.isolation.linux_base import LinuxIsolation, let_through

_log = logging.getLogger(__name__)

_TUN_DEVICE = "/dev/net/tun"


def _usable_slirp4netns() -> str | None:
    program = shutil.which("slirp4netns")
    if program and not os.access(_TUN_DEVICE, os.R_OK | os.W_OK):
        _log.warning("guests get no network of their own, since this account cannot open %s", _TUN_DEVICE)
        return None
    return program


class Levels:
    """Each level yields its forms, best first, or raises with the reason why it has none."""

    def __init__(self, account: GuestAccount | None, agents_folders: Sequence[Path]) -> None:
        """If there is no `account`, guests run as the agent does."""
        systems_prefix = {Path(sys.prefix)}.intersection(SYSTEM_FOLDERS)
        homes = home_folders() - {Path("/"), *systems_prefix}
        self._private = [path.resolve() for path in (*homes, *agents_folders)]
        self._account = account
        self._agents_folders = agents_folders
        slirp4netns = _usable_slirp4netns()
        self._relays = [slirp4netns, None] if slirp4netns else [None]
        self.by_name: dict[str, Callable[[], Iterator[Isolation]]] = {
            "bubblewrap": self._bubblewraps,
            "account": self._accounts,
            "landlock": self._landlocks,
        }
        if account:
            self.by_name["none"] = self._bare_accounts

    def _bubblewraps(self) -> Iterator[Isolation]:
        if not (program := shutil.which("bwrap")):
            raise HarvesterError("bubblewrap is not installed")
        for slirp4netns in self._relays:
            yield Bubblewrap(os.path.realpath(program), slirp4netns, self._private, self._account)

    def _accounts(self) -> Iterator[Isolation]:
        if not self._account:
            raise HarvesterError("the agent is not a system service, running as root")
        for slirp4netns in self._relays:
            yield AccountIsolation(self._private, self._account, slirp4netns, can_mount=True)
        self._open_agents_folders()
        yield AccountIsolation(self._private, self._account, None, can_mount=False)

    def _landlocks(self) -> Iterator[Isolation]:
        if restrictions.landlock_abi() < restrictions.LANDLOCK_ABI_MIN:
            raise HarvesterError("it takes Linux 6.2 or later, with Landlock turned on")
        for slirp4netns in self._relays:
            yield Landlock(self._private, self._account, slirp4netns)
        if self._account:
            self._open_agents_folders()
            yield Landlock(self._private, self._account, can_mount=False)

    def _bare_accounts(self) -> Iterator[Isolation]:
        yield LinuxIsolation(self._account)
        self._open_agents_folders()
        yield LinuxIsolation(self._account, can_mount=False)

    def _open_agents_folders(self) -> None:
        """Opens the way to the environments. The keys and other jobs' files stay closed."""
        for folder in self._agents_folders:
            let_through(folder)
