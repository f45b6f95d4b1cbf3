"""Finds the best level that really works here, by starting Python under each in turn."""

import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from harvester.errors import HarvesterError
from harvester.settings import AgentSettings
from harvester_agent.isolation.cell import Isolation

Trial = Callable[[Isolation, bool], str | None]
"""Runs something under a level, with or without the network, and returns what went wrong."""

CURE = (
    "install bubblewrap, or set --isolation none"
    if sys.platform == "linux"
    else "set --isolation none to accept that"
)

_log = logging.getLogger(__name__)


def choose(wanted: str, guest_account: str, agents_folders: Sequence[Path], trial: Trial) -> Isolation:
    levels: dict[str, Callable[[], Iterator[Isolation]]] = {}
    if sys.platform == "linux":
        from harvester_agent.isolation import linux

        levels = linux.levels(guest_account, agents_folders)
    elif wanted not in ("auto", "none"):
        raise HarvesterError(f"--isolation {wanted} takes Linux; this system has only none")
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


def is_exposed(level: str, settings: AgentSettings) -> bool:
    """A desktop is lent with no walls only if its settings say so."""
    return level == "none" and settings.isolation != "none" and not settings.dedicated
