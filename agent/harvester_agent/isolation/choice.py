"""Finds the best level that really works here, by starting Python under each in turn."""

import logging
import os
import pwd
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from harvester.errors import HarvesterError
from harvester_agent.guests.warden import walls
from harvester_agent.isolation.bubblewrap import Bubblewrap
from harvester_agent.isolation.cell import Isolation
from harvester_agent.isolation.lesser import Account, Landlock

Trial = Callable[[Isolation, bool], str | None]
"""Runs something under a level, with or without the network, and returns what went wrong."""

_log = logging.getLogger(__name__)


def choose(wanted: str, guest_account: str, agents_folders: Sequence[Path], trial: Trial) -> Isolation:
    homes = {Path.home(), *(Path(entry.pw_dir) for entry in pwd.getpwall() if 1000 <= entry.pw_uid < 60000)}
    private = [path.resolve() for path in (*(homes - {Path("/"), Path(sys.prefix)}), *agents_folders)]
    levels: dict[str, Callable[[], Iterator[Isolation]]] = {
        "bubblewrap": lambda: _bubblewraps(private),
        "account": lambda: _accounts(guest_account, agents_folders, private),
        "landlock": lambda: _landlocks(private),
    }
    for level in levels.keys() if wanted == "auto" else levels.keys() & {wanted}:
        trouble: str | None = None
        try:
            for isolation in levels[level]():
                if (trouble := trial(isolation, not isolation.network_exposes)) is None:
                    return isolation
        except HarvesterError as error:
            trouble = str(error)
        if wanted != "auto":
            raise HarvesterError(f"--isolation {wanted} does not work here: {trouble}")
        _log.info("no isolation by %s: %s", level, trouble)
    return Isolation()


def _bubblewraps(private: Sequence[Path]) -> Iterator[Isolation]:
    if not (program := shutil.which("bwrap")):
        raise HarvesterError("bubblewrap is not installed")
    if slirp4netns := shutil.which("slirp4netns"):
        yield Bubblewrap(program, slirp4netns, private)
    yield Bubblewrap(program, None, private)


def _accounts(name: str, agents_folders: Sequence[Path], private: Sequence[Path]) -> Iterator[Isolation]:
    if os.getuid() != 0:
        raise HarvesterError("the agent is not a system service, running as root")
    try:
        account = pwd.getpwnam(name)
    except KeyError:
        raise HarvesterError(f"there is no account {name}") from None
    if account.pw_uid == 0:
        raise HarvesterError(f"{name} is root")
    yield Account(account, agents_folders, private)


def _landlocks(private: Sequence[Path]) -> Iterator[Isolation]:
    if walls.landlock_abi() < walls.LANDLOCK_ABI_MIN:
        raise HarvesterError("it takes Linux 6.2 or later, with Landlock turned on")
    yield Landlock(private)
