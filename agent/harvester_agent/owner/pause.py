"""Stores the owner's pause, so that it outlives a restart."""

import math
import time
from pathlib import Path

from msgspec import Struct

from harvester.host.versioned_file import DamagedFile, VersionedFile
from harvester_agent import clock
from harvester_agent.core.events import Paused


class Pause(Struct):
    began_at: float
    duration_s: float | None

    def as_event(self) -> Paused:
        if self.duration_s is None:
            return paused_for(None)
        return paused_for(self.duration_s - max(0.0, time.time() - self.began_at))


class PauseFile:
    def __init__(self, folder: Path) -> None:
        self._file = VersionedFile(folder / "pause.json", Pause)

    def recall(self) -> Paused | None:
        try:
            record = self._file.read()
        except DamagedFile:
            return paused_for(None)  # The owner asked for something, and this errs on their side.
        return record.as_event() if record else None

    def remember(self, duration_s: float | None) -> None:
        self._file.write(Pause(time.time(), duration_s))

    def forget(self) -> None:
        self._file.path.unlink(missing_ok=True)


def paused_for(duration_s: float | None) -> Paused:
    if duration_s is None:
        return Paused(math.inf, "paused here until resumed")
    end = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(time.time() + duration_s))
    return Paused(clock.now() + duration_s, f"paused here until {end}")
