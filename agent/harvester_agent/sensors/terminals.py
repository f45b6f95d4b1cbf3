"""Notices typing at consoles, in terminal windows and over SSH, by each terminal's access time."""

import contextlib
import glob
import os
import stat
import sys
import time

from harvester_agent import clock
from harvester_agent.core.sensor_events import Input
from harvester_agent.sensors.base import OnInput

_CONSOLES = tuple(f"/dev/tty{number}" for number in range(1, 13))


class TerminalSensor:
    name = "tty"

    def __init__(self, on_input: OnInput) -> None:
        self._on_input = on_input
        self._read_at: dict[str, float] | None = None

    def poll(self, closely: bool) -> bool:
        before = self._read_at
        self._read_at = _access_times()
        if before is None:
            ago_s = time.time() - max(self._read_at.values(), default=0)
            self._on_input(Input(clock.now() - max(0, ago_s), "a terminal"))
        elif any(before.get(path, read_at) != read_at for path, read_at in self._read_at.items()):
            # Only a change is trusted from here on, because the wall clock may jump.
            self._on_input(Input(clock.now(), "a terminal"))
        return False


def _access_times() -> dict[str, float]:
    times = {}
    for path in _terminals():
        with contextlib.suppress(FileNotFoundError):
            status = os.stat(path)
            if not status.st_mode & stat.S_ISVTX:  # That bit marks a terminal of `harvester exec`.
                times[path] = status.st_atime
    return times


def _terminals() -> list[str]:
    if sys.platform == "darwin":
        return glob.glob("/dev/ttys[0-9][0-9][0-9]")
    return [*_CONSOLES, *(f"/dev/pts/{name}" for name in os.listdir("/dev/pts") if name.isdigit())]
