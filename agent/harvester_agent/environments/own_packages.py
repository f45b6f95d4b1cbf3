"""Tells whether the agent's own packages are those that a job needs, in which case nothing is built."""

import os
import sys
from functools import lru_cache

from harvester.host import packages
from harvester.host.packages import INSTALLATION_TOOLS, Package
from harvester.model import Environment


def are_the_same_as(wanted: Environment) -> bool:
    """Tells whether the agent has the same packages as the submitter, with the same files."""
    # Installing or removing a package changes the date of the folder that holds it.
    dates = tuple(
        os.stat(folder).st_mtime_ns
        for folder in sys.path
        if folder.endswith("-packages") and os.path.isdir(folder)
    )
    own = _installed(dates)
    pinned = {pin.partition("==")[0]: pin for pin in wanted.pins}
    spare = (package for name, package in own.items() if name not in pinned)
    if not all(package.is_local or package.name in INSTALLATION_TOOLS for package in spare):
        return False
    if any(name not in own or own[name].pin != pin for name, pin in pinned.items()):
        return False
    # The file that an installed package came from is gone, so only its content can be compared.
    by_file = (pin for pin in wanted.pins if pin in wanted.hashes or pin in wanted.wheels)
    if not all(map(wanted.content_of, by_file)):
        return False
    return wanted.contents.items() <= _contents(dates).items()


@lru_cache(maxsize=1)
def _installed(dates: tuple[int, ...]) -> dict[str, Package]:
    return {name: each for name, each in packages.installed_in(sys.path).items() if not each.is_editable}


@lru_cache(maxsize=1)
def _contents(dates: tuple[int, ...]) -> dict[str, str]:
    return {name: each.content_digest() for name, each in _installed(dates).items()}
