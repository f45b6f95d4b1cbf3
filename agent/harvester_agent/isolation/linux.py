"""The levels that Linux offers, best first."""

import os
import pwd
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from harvester.errors import HarvesterError
from harvester_agent.guests.warden import walls
from harvester_agent.isolation.cell import Isolation

assert sys.platform == "linux"

from harvester_agent.isolation.bubblewrap import Bubblewrap
from harvester_agent.isolation.lesser import Account, Landlock


def levels(
    guest_account: str, agents_folders: Sequence[Path]
) -> dict[str, Callable[[], Iterator[Isolation]]]:
    """Each yields its forms, or raises with the reason why it has none."""
    homes = {Path.home(), *(Path(entry.pw_dir) for entry in pwd.getpwall() if 1000 <= entry.pw_uid < 60000)}
    private = [path.resolve() for path in (*(homes - {Path("/"), Path(sys.prefix)}), *agents_folders)]
    return {
        "bubblewrap": lambda: _bubblewraps(private),
        "account": lambda: _accounts(guest_account, agents_folders, private),
        "landlock": lambda: _landlocks(private),
    }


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
