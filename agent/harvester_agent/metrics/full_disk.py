"""Notices that a guest's disk has been full, however briefly.

Many programs take no notice of a write that fails and exit with 0, and no system tells one process that
another has run out of space. So the free space is read again before the fastest writer could have used it
up: once a second on a roomy disk, and thousands of times a second on one that is nearly full.
"""

import os
import shutil
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

_FULL_BELOW_BYTES = 1 << 20
_FULL_BELOW_FRACTION = 0.1
"""On a tiny disk this share of it takes the place of that number."""
_FASTEST_BYTES_PER_S = 8 << 30
_PAUSE_S_MIN = 0.0002
_PAUSE_S_MAX = 1.0
_STILL_PAUSE_S = 0.02
"""While the guest stands still it cannot write, so there is no hurry."""
_SPEEDING_UP = 2
"""A writer is taken to be able to speed up by this factor between two readings."""


class Trend:
    """Judges readings of the room on a disk, and says when the next is due."""

    def __init__(self) -> None:
        self.was_full = False
        self._last: tuple[float, int] | None = None
        self._bytes_per_s = 0.0

    def note(self, now: float, room_bytes: int) -> float:
        """Takes the room that is left before the disk counts as full. Returns the pause until the next."""
        self.was_full |= room_bytes < 0
        if self._last and now > self._last[0]:
            gap_s = now - self._last[0]
            room_before = self._last[1]
            # Room has been freed, and at its earlier rate the disk could have filled up before that.
            may_have_filled = _SPEEDING_UP * self._bytes_per_s * gap_s > room_before
            self.was_full |= room_bytes > room_before and may_have_filled
            self._bytes_per_s = min((room_before - room_bytes) / gap_s, _FASTEST_BYTES_PER_S)
        self._last = now, room_bytes
        return min(max(room_bytes / _FASTEST_BYTES_PER_S, _PAUSE_S_MIN), _PAUSE_S_MAX)

    def skip(self) -> None:
        """Forgets the last reading, so that the time since then is not judged."""
        self._last = None
        self._bytes_per_s = 0.0


class FullDiskWatch:
    """Watches the disk under a folder from a thread of its own, for as long as a guest could write."""

    def __init__(self, folder: Path, is_still: Callable[[], bool]) -> None:
        self._folder = folder
        self._is_still = is_still
        self._trend = Trend()
        self._lock = threading.Lock()
        self._has_begun = threading.Event()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="disk", daemon=True)

    @property
    def was_full(self) -> bool:
        """This is as of the last reading."""
        return self._trend.was_full

    def start_thread(self) -> None:
        """A thread inherits its starter's priority, and one with a low priority would read too late."""
        self._thread.start()

    def begin(self) -> None:
        """Begins the readings. A second call does nothing."""
        self._has_begun.set()

    def stop(self) -> None:
        self._stopped.set()
        self._has_begun.set()

    def has_been_full(self) -> bool:
        """Tells whether the disk has been full since the start, or is now."""
        self._read()
        return self.was_full

    def _watch(self) -> None:
        self._has_begun.wait()
        pause_s = 0.0
        while not (self._stopped.wait(pause_s) or self.was_full):
            if self._is_still():
                with self._lock:
                    self._trend.skip()
                pause_s = max(_STILL_PAUSE_S, _room_bytes(self._folder) / _FASTEST_BYTES_PER_S)
                pause_s = min(pause_s, _PAUSE_S_MAX)
            else:
                pause_s = self._read()

    def _read(self) -> float:
        with self._lock:
            return self._trend.note(time.monotonic(), _room_bytes(self._folder))


def _room_bytes(folder: Path) -> int:
    """Returns how much can be written before the disk counts as full, which is negative once it does."""
    if sys.platform == "win32":
        total_bytes, _, free_bytes = shutil.disk_usage(folder)
    else:
        disk = os.statvfs(folder)
        total_bytes = disk.f_blocks * disk.f_frsize
        free_bytes = disk.f_bavail * disk.f_frsize
        if disk.f_files and not disk.f_favail:  # It has no room for another file, however small.
            return -1
    return free_bytes - min(_FULL_BELOW_BYTES, int(_FULL_BELOW_FRACTION * total_bytes))
