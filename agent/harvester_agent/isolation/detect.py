"""Finds the best level that really works here, by starting Python under each in turn."""

import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from harvester.config.agent import AgentSettings
from harvester.errors import HarvesterError
from harvester_agent.isolation.sandbox import Isolation

Trial = Callable[[Isolation], str | None]
"""Runs something under a level, and returns what went wrong."""

CURE = (
    "make bubblewrap work, run the agent as root, or accept --isolation landlock or --isolation none"
    if sys.platform == "linux"
    else "set --isolation none to accept that"
)

_log = logging.getLogger(__name__)


def choose(settings: AgentSettings, agents_folders: Sequence[Path], trial: Trial) -> Isolation:
    wanted = settings.isolation
    levels: Mapping[str, Callable[[], Iterator[Isolation]]] = {}
    if sys.platform == "linux":
        from harvester_agent.isolation import account, linux

        if account.is_root_among_accounts():
            try:
                guests = account.GuestAccount.named(settings.guest_account)
                return _first_that_works(linux.Levels(guests, agents_folders).by_name, wanted, trial)
            except HarvesterError as error:
                if not settings.allow_root_guests:
                    raise
                _log.warning("%s", error)
        levels = linux.Levels(None, agents_folders).by_name
    elif wanted not in ("auto", "none"):
        raise HarvesterError(f"--isolation {wanted} takes Linux; this system has only none")
    if sys.platform != "win32" and os.getuid() == 0:
        _log.warning("guests run as root here, and own what root owns; give the agent an ordinary account")
    return _first_that_works(levels, wanted, trial)


def is_exposed(level: str, settings: AgentSettings) -> bool:
    """Returns whether a desktop has only Landlock or no sandbox, without its settings naming that level."""
    return level in ("landlock", "none") and settings.isolation != level and not settings.dedicated


def offers_network(isolation: Isolation, settings: AgentSettings) -> bool:
    """Decides whether to take jobs that need the network.

    Sharing the machine's own takes the admin's consent.
    """
    if not settings.allow_network or isolation.has_own_network:
        return settings.allow_network
    if settings.allow_host_network or settings.isolation == "none":
        _log.warning("--allow-network here also exposes %s", isolation.network_exposes)
        return True
    _log.warning(
        "no job that needs the network is taken, since it would reach %s; "
        "make slirp4netns work, or accept that with --allow-host-network",
        isolation.network_exposes,
    )
    return False


def _first_that_works(
    levels: Mapping[str, Callable[[], Iterator[Isolation]]], wanted: str, trial: Trial
) -> Isolation:
    """Tries each form of each level in turn. `none` is among them only where it takes a change of account."""
    for level in levels.keys() if wanted == "auto" else levels.keys() & {wanted}:
        trouble = ""
        try:
            for isolation in levels[level]():
                if (failure := trial(isolation)) is None:
                    if trouble:
                        _log.warning("isolation by %s works only %s: %s", level, isolation.lack, trouble)
                    return isolation
                trouble = failure
        except HarvesterError as error:
            trouble = str(error)
        if level == "none":
            raise HarvesterError(
                f"guests cannot run under an unprivileged account ({trouble}); "
                "install Harvester where every account can read it, or set --allow-root-guests"
            )
        if wanted != "auto":
            raise HarvesterError(f"--isolation {wanted} does not work here: {trouble}")
        _log.warning("no isolation by %s: %s", level, trouble)
    return Isolation()
