"""Keeps an agent's cache of data within its size, and out of the way of a disk that is running short."""

import contextlib
import logging
import math
import shutil
import threading
from collections.abc import Callable
from pathlib import Path

from harvester_agent.metrics import disk_space
from harvester_agent.processes import priority
from harvester_agent.runner.cache import eviction
from harvester_agent.runner.cache.claims import Claims
from harvester_agent.runner.cache.hints import Hints
from harvester_agent.runner.cache.spare_folders import SpareFolders
from harvester_agent.runner.cache.whole_files import TRUSTED_NS, WholeFiles
from harvester_checkpoint.store import disk

_KEPT_SHARE = 0.9
"""A cache that is too large shrinks to this share of its size, so that it need not be listed again soon."""
_RESERVES_LEFT_FREE = 2
"""The cache yields before the disk is down to the owner's reserve, at which guests are turned away."""

_log = logging.getLogger(__name__)


class DataCache:
    """The one cache of an agent. An attempt reaches its user's part of it through a `UserCache`.

    The files are its only record, and a file's date is the time of its last use. Any file may be deleted at
    any time: an attempt has hard links of its own to the chunks that it needs.
    """

    def __init__(
        self,
        folder: Path,
        workspaces: Path,
        size_bytes: int,
        reserve_bytes: int,
        announce: Callable[[dict[str, frozenset[int]]], None],
    ) -> None:
        folder.mkdir(mode=0o700, exist_ok=True)
        self.folder = folder
        self.users = folder / "users"
        self.resize(size_bytes, reserve_bytes)
        self.hints = Hints(folder, announce)
        self.whole_files = WholeFiles(folder, workspaces)
        self.spare_folders = SpareFolders()
        self.times_cleared = 0
        self._workspaces = workspaces
        self._claims: dict[str, Claims] = {}
        self._lock = threading.Lock()
        self._trimming = threading.Lock()
        self._held_bytes: float = math.inf
        """The cache holds no more than this."""
        self._yielding: dict[Path, int] = {}
        """These folders may hold something that can be deleted. Each comes with the number of its disk."""
        self._thread = threading.Thread()
        self._note_yielding()

    def resize(self, size_bytes: int, reserve_bytes: int) -> None:
        self.size_bytes = size_bytes
        self.capacity_bytes = int(_KEPT_SHARE * size_bytes)
        self._reserve_bytes = reserve_bytes

    @property
    def can_free_disk(self) -> bool:
        """Says whether the cache may yet free some of the disk that guests write to."""
        return bool(self._yielding) and self._workspaces.stat().st_dev in self._yielding.copy().values()

    def free_bytes(self, folder: Path) -> int:
        """Returns how much the cache may add to this folder's disk, which is negative if it must yield."""
        usage = shutil.disk_usage(folder)
        return usage.free - _RESERVES_LEFT_FREE * disk_space.reserve_of(usage.total, self._reserve_bytes)

    def claims_of(self, user: str) -> Claims:
        return self._claims.setdefault(user, Claims())

    def note_growth(self, size_bytes: int) -> None:
        with self._lock:
            self._held_bytes += size_bytes

    def note_release(self) -> None:
        """Notes that an attempt has gone, so that what it used may now be deleted."""
        self._note_yielding()
        self.trim()

    def watch(self) -> None:
        """Trims the cache on another thread if that is due. It is called at every sample, and is cheap."""
        if self._yielding and not self._thread.is_alive() and self._is_due(0):
            self._thread = threading.Thread(target=self._trim_at_leisure, name="cache", daemon=True)
            self._thread.start()

    def trim(self, wanted_bytes: int = 0) -> None:
        """Deletes what must go for the cache to be within its size, and for its disks to have that room."""
        with self._trimming:
            if not self._is_due(wanted_bytes):
                return
            folders = self._folders()
            if self._held_bytes > self.size_bytes:
                self._shrink(folders)
            for folder, number in self._yielding.copy().items():
                if (lacking_bytes := self._lacking_bytes(folder, wanted_bytes)) > 0:
                    alike = {each: age for each, age in folders.items() if self._yielding.get(each) == number}
                    if not eviction.evict(alike, lacking_bytes):
                        self._yielding.pop(folder, None)
            self.hints.add()

    def clear(self) -> Callable[[], None]:
        """Has present attempts keep nothing more, and returns a function that deletes all that is kept."""

        def delete() -> None:
            priority.lower_this_thread()
            with self._trimming:
                for folder in self._folders():
                    try:
                        disk.remove(folder)
                    except OSError as error:
                        _log.warning("could not empty the cache at %s: %s", folder, error)
                self.hints.add()

        self.times_cleared += 1
        return delete

    def _note_yielding(self) -> None:
        with self._trimming:
            for folder in self._folders():
                with contextlib.suppress(OSError):
                    self._yielding[folder] = folder.stat().st_dev

    def _shrink(self, folders: eviction.Folders) -> None:
        with self._lock:
            self._held_bytes = 0  # What is added from now on may be counted twice, but is never missed.
        held_bytes = eviction.measure(folders)
        if held_bytes > self.size_bytes:
            held_bytes -= eviction.evict(folders, held_bytes - self.capacity_bytes)
        with self._lock:
            self._held_bytes += held_bytes
            if held_bytes > self.size_bytes:
                self._yielding = {}  # The rest is in use.

    def _is_due(self, wanted_bytes: int) -> bool:
        return self._held_bytes > self.size_bytes or any(
            self._lacking_bytes(folder, wanted_bytes) > 0 for folder in self._yielding.copy()
        )

    def _lacking_bytes(self, folder: Path, wanted_bytes: int) -> int:
        try:
            return wanted_bytes - self.free_bytes(folder)
        except FileNotFoundError:
            self._yielding.pop(folder, None)
            return 0

    def _trim_at_leisure(self) -> None:
        priority.lower_this_thread()
        self.trim()

    def _folders(self) -> eviction.Folders:
        """A whole file only saves copying, so it goes before any chunk that was used in the day before it."""
        return {self.users: 0} | dict.fromkeys(self.whole_files.folders(), TRUSTED_NS)
