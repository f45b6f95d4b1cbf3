"""Measures a guest's memory, and tells what is the job's own from what saving it takes."""

import contextlib
import math
import threading
import time
from collections.abc import Collection, Iterable
from typing import NamedTuple

import psutil

Processes = Collection[psutil.Process]

_SHARED_BYTES_MIN = 32 << 20
"""If a job's processes could share no more than this, it is not worth finding out whether they do."""
_SHARING_STALE_S = 5.0
_SHARING_STALE_GROWTH = 1.1


class Reading(NamedTuple):
    own_bytes: int
    saving_bytes: int = 0
    """While the job is being saved or loaded, it holds this much more."""
    used_bytes: int = 0
    """This is `own_bytes` with the pages that processes share counted about once, even within the share."""


class _Sharing(NamedTuple):
    """Says by how much the sum of the processes' resident sizes was too large, when that was last checked."""

    at: float
    resident_bytes: int
    repeated_bytes: int


class MemoryMeter:
    """Measures a job's memory, without what saving or loading it takes.

    A job is saved and loaded inside its own process, which can take several times its memory. Meanwhile the
    job is taken to use what it used just before. Afterwards the process seldom shrinks back all the way, and
    that residue is not the job's either. Nor is a forked copy that writes a checkpoint.

    Any thread may call these methods.
    """

    def __init__(self) -> None:
        self.own_bytes = 0
        """This is as of the last reading."""
        self.residue_bytes = 0
        self._lock = threading.Lock()
        self._share_bytes = 0
        self._used_bytes = 0
        self._before_saving: tuple[int, set[int]] | None = None
        """While it is being saved, this holds the resident size and the pids that it had before."""
        self._copies: set[int] = set()
        self._sharing = _Sharing(-math.inf, 0, 0)

    @property
    def is_saving(self) -> bool:
        return self._before_saving is not None

    def read(self, processes: Processes, share_bytes: int) -> Reading:
        """Takes a reading.

        Past the job's share, pages that its processes share are counted once, which is slow.
        """
        with self._lock:
            self._share_bytes = share_bytes
            sizes = self._resident_sizes(processes)
            total_bytes = self._measure(processes, sum(sizes))
            if self.is_saving:
                return Reading(self.own_bytes, max(0, total_bytes - self.own_bytes), self._used_bytes)
            self.own_bytes = max(0, total_bytes - self.residue_bytes)
            is_precise = total_bytes != sum(sizes)
            repeated_bytes = 0 if is_precise else self._counted_repeatedly(processes, sizes)
            self._used_bytes = max(0, self.own_bytes - repeated_bytes)
            return Reading(self.own_bytes, used_bytes=self._used_bytes)

    def begin_saving(self, processes: Processes) -> None:
        with self._lock:
            if not self.is_saving:
                self._copies &= {process.pid for process in processes}
                size = sum(self._resident_sizes(processes))
                self.own_bytes = max(0, self._measure(processes, size) - self.residue_bytes)
                self._before_saving = size, {process.pid for process in processes}

    def begin_loading(self, saved_bytes: int) -> None:
        """Stops counting new memory against the job while its checkpoint loads, until `end_saving`.

        `saved_bytes` is what the job used when it was saved, or 0 if that is not known.
        """
        with self._lock:
            self.own_bytes = saved_bytes
            self._before_saving = saved_bytes, set()

    def end_saving(self, processes: Processes, *, has_forked: bool) -> None:
        """Notes the end of saving or loading, and what it has left behind."""
        with self._lock:
            if self._before_saving is None:
                return
            size_before, pids_before = self._before_saving
            self._before_saving = None
            if has_forked:
                self._copies |= {process.pid for process in processes} - pids_before
            if size_before:
                growth_bytes = sum(self._resident_sizes(processes)) - size_before
                self.residue_bytes = max(0, self.residue_bytes + growth_bytes)

    def _measure(self, processes: Processes, resident_bytes: int) -> int:
        if resident_bytes > self._share_bytes + self.residue_bytes:
            return sum(map(_proportional_size, self._without_copies(processes)))
        return resident_bytes

    def _counted_repeatedly(self, processes: Processes, sizes: list[int]) -> int:
        """Estimates what forked workers share with their parent. That is slow to find, so it is kept."""
        resident_bytes = sum(sizes)
        could_share_bytes = resident_bytes - max(sizes, default=0)
        if could_share_bytes < _SHARED_BYTES_MIN:
            return 0
        last = self._sharing
        has_grown = resident_bytes > _SHARING_STALE_GROWTH * last.resident_bytes
        if has_grown or time.monotonic() > last.at + _SHARING_STALE_S:
            precise_bytes = sum(map(_proportional_size, self._without_copies(processes)))
            self._sharing = _Sharing(time.monotonic(), resident_bytes, max(0, resident_bytes - precise_bytes))
        return min(self._sharing.repeated_bytes, could_share_bytes)

    def _resident_sizes(self, processes: Processes) -> list[int]:
        sizes = []
        for process in self._without_copies(processes):
            with contextlib.suppress(psutil.Error, OSError):
                sizes.append(process.memory_info().rss)
        return sizes

    def _without_copies(self, processes: Processes) -> Iterable[psutil.Process]:
        return (process for process in processes if process.pid not in self._copies)


def _proportional_size(process: psutil.Process) -> int:
    """Falls back to the resident size where the system will not say which pages are shared."""
    with contextlib.suppress(psutil.Error, OSError):
        memory = process.memory_full_info()
        return int(getattr(memory, "pss", memory.uss))
    with contextlib.suppress(psutil.Error, OSError):
        return int(process.memory_info().rss)
    return 0
