"""Finds the programs that run on this machine, other than the agent's own."""

import contextlib
import math
import os
import sys
from collections import Counter
from collections.abc import Sequence

import psutil

from harvester_agent import clock

_SETTLING_S = 3.0
_REREAD_S = 30.0


class Programs:
    """Caches the names of processes.

    Reading them is slow, so each is read while it is new, and then seldom.
    """

    def __init__(self) -> None:
        self._names: dict[int, str] = {}
        self._first_seen_at: dict[int, float] = {}
        self._all_read_at = -math.inf
        self._looked_at = -math.inf

    def first_running(self, wanted: Sequence[str]) -> str | None:
        now = clock.now()
        if now > self._all_read_at + _REREAD_S:
            self._names = {}
            self._all_read_at = now
        self._first_seen_at = {pid: self._first_seen_at.get(pid, now) for pid in psutil.pids()}
        # A new process may not have started its program yet, so its name is read again at the next look.
        settled_at = self._looked_at - _SETTLING_S
        self._looked_at = now
        self._names = {
            pid: self._names[pid] if pid in self._names and at < settled_at else _name_of(pid)
            for pid, at in self._first_seen_at.items()
        }
        as_written = {_plain(name): name for name in wanted}
        matches = ((pid, as_written[name]) for pid, name in self._names.items() if name in as_written)
        return next((name for pid, name in matches if _is_a_live_stranger(pid)), None)


def is_ours(pid: int) -> bool:
    """Returns whether a process is the agent, or something that it started."""
    with contextlib.suppress(psutil.Error):
        return pid == os.getpid() or any(
            parent.pid == os.getpid() for parent in psutil.Process(pid).parents()
        )
    return False


def largest(account: str, count: int) -> tuple[str, ...]:
    """Returns the names of an account's programs that use the most memory.

    On Windows, every account counts.
    """
    sizes: Counter[str] = Counter()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if sys.platform == "win32" or str(process.uids().real) == account:
                sizes[process.name().removesuffix(".exe")] += process.memory_info().rss
    return tuple(
        name for name, _ in sizes.most_common() if name and not {*name} & {*",/\\"} and name != "harvester"
    )[:count]


def _is_a_live_stranger(pid: int) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return (
            sys.platform == "win32" or psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        ) and not is_ours(pid)
    return False


def _name_of(pid: int) -> str:
    with contextlib.suppress(psutil.Error):
        return _plain(psutil.Process(pid).name())
    return ""


def _plain(name: str) -> str:
    return name.casefold().removesuffix(".exe")
