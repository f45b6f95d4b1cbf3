"""Passes the unchanged files of an attempt that has just ended to the same user's next attempt.

An array's tasks and a DAG's nodes follow each other within moments and start among the same files. Moving a
folder is much cheaper than deleting its files and writing them again.
"""

import contextlib
import os
import stat
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path

from msgspec import Struct

from harvester_agent.runner.extra_attributes import has_extra_attributes
from harvester_agent.runner.file_hash_cache import FileHashCache
from harvester_checkpoint.store import disk, sparse, trees
from harvester_checkpoint.store.manifest import Entry, File, Folder
from harvester_checkpoint.store.trees import ScannedFile

WORTH_PASSING_ON_ENTRIES = 200
_OFFERED_FOR_S = 2.0
_USUAL_FOLDER_MODE = 0o755


class SpareFolder(Struct, eq=False):
    """The folder of an attempt that has no process left."""

    user: str
    path: Path
    hashes: FileHashCache

    def move_into(self, folder: Path, entries: Mapping[str, Entry]) -> dict[bytes, int]:
        """Moves only what is known to match the entries into an empty folder. Returns the inodes by path."""
        owner = os.stat(folder)

        def delete(found: ScannedFile) -> None:
            trees.delete(self.path, found.path)

        def stays(found: ScannedFile) -> bool:
            if self._matches(found, entries.get(found.path)) and not has_extra_attributes(found, owner):
                return True
            delete(found)
            return False

        kept = list(trees.walk(self.path, stays, on_other=delete))
        for found in kept:
            if "/" not in found.path:
                os.rename(found.source, folder / found.path)
        return {os.fsencode(found.path): found.status.st_ino for found in kept if found.is_file}

    def _matches(self, found: ScannedFile, entry: Entry | None) -> bool:
        if isinstance(entry, File):
            is_alone = found.status.st_nlink == 1 and entry.link_group is None
            has_new_holes = sparse.has_holes(found.status) and not entry.is_sparse
            return found.is_file and is_alone and not has_new_holes and self.hashes.holds(found, entry)
        if isinstance(entry, Folder) and found.is_folder:
            mode = _USUAL_FOLDER_MODE if entry.mode is None else entry.mode
            return stat.S_IMODE(found.status.st_mode) == mode
        return False


class SpareFolders:
    """Holds an agent's spare folders. The thread of the attempt that offers one also deletes it."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._deleting = threading.Lock()
        self._offered: list[SpareFolder] = []
        self._in_use: set[SpareFolder] = set()

    @contextlib.contextmanager
    def offer(self, spare: SpareFolder) -> Iterator[None]:
        """Offers a folder at once. Leaving the block waits briefly for a taker, and deletes what is left."""
        with self._changed:
            self._offered.append(spare)
        try:
            yield
        finally:
            with self._changed:
                if not self._changed.wait_for(lambda: spare not in self._offered, _OFFERED_FOR_S):
                    self._offered.remove(spare)
                self._changed.wait_for(lambda: spare not in self._in_use)
            # Threads that delete many files at once spend most of their time in handing over Python's lock.
            with self._deleting, contextlib.suppress(OSError):
                disk.remove(spare.path)

    def fill(self, user: str, folder: Path, entries: Mapping[str, Entry]) -> dict[bytes, int]:
        """Fills an empty folder from any of this user's. Returns the right files' inodes by path."""
        with self._changed:
            if not (spare := next((each for each in self._offered if each.user == user), None)):
                return {}
            self._offered.remove(spare)
            self._in_use.add(spare)
        try:
            return spare.move_into(folder, entries)
        except (OSError, RecursionError):
            return {}  # Unpacking checks whatever has been moved.
        finally:
            with self._changed:
                self._in_use.remove(spare)
                self._changed.notify_all()
