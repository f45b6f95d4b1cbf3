"""Finds what has changed in a batch worker's folder, and can make it as it was for the next item."""

import os
import sys
import time
from collections.abc import Collection, Iterable
from pathlib import Path

from harvester.jobs import changes
from harvester.protocol.transfer import Transfer
from harvester_agent.runner.file_hash_cache import FileHashCache
from harvester_agent.runner.workspace import Workspace
from harvester_checkpoint.store import trees
from harvester_checkpoint.store.blobs import ReadChunk
from harvester_checkpoint.store.chunks import ChunkStore
from harvester_checkpoint.store.manifest import Entry, Folder, Manifest
from harvester_checkpoint.store.trees import ScannedFile

_SETTLED_S = 2.0


class WorkdirDiffer:
    def __init__(
        self, workspace: Workspace, store: ChunkStore, read: ReadChunk, entries: Iterable[Entry]
    ) -> None:
        """`read` gives the chunks of the `entries`."""
        self.unreadable: list[str] = []
        self.is_spoiled = False
        """The folder cannot be made as it was."""
        self._workspace = workspace
        self._store = store
        self._read = read
        self._known = FileHashCache()
        self._given = {os.fsdecode(entry.path): entry for entry in entries}
        self._marks: dict[str, object] = {}
        self._litter: list[str] = []
        """What never travels, such as a pipe or compiled Python."""
        self._mount_points: dict[Path, set[str]] = {}
        self._learn(self._walk(), ())

    def note_temporary(self) -> None:
        """Once the sandbox stands, and before any item has run in it."""
        folders = self._workspace.temporary, self._workspace.shared_memory
        self._mount_points = {folder: set(os.listdir(folder)) for folder in folders}

    def may_have_changed(self) -> bool:
        try:
            return self._is_changed(self._walk())
        except OSError:
            return True

    def take(self, pids: Collection[int], *, for_good: bool) -> Manifest:
        """Lists the changes while these processes stand still.

        With `for_good`, later changes are counted from the present files.
        """
        everything = self._walk()
        made = self._describe(everything)
        difference = self._difference(everything, made)
        if for_good:
            self._given = {
                found.path: made.get(found.path) or self._given[found.path] for found in everything
            }
            self._learn(everything, pids)
            if sys.platform != "linux":
                # Files that have not changed lately are trusted, so that no batch must read them all again.
                aged = (found for found in everything if found.status.st_mtime < time.time() - _SETTLED_S)
                self._marks |= {found.path: _mark(found) for found in aged}
        return difference

    def apply(self, update: Manifest, transfer: Transfer) -> None:
        """Brings the folder up to date with an executor's own, between two calls."""
        given = changes.by_path(self._given.values())
        wanted = changes.updated(given, update)
        deleted = given.keys() - wanted.keys()
        due = changes.with_folders(changes.changed_paths(wanted, given) | deleted) & wanted.keys()
        entries = tuple(wanted[path] for path in sorted(due))
        transfer.download(Manifest(entries).chunks(), self._store)
        self._workspace.update(entries, deleted, self._store.get)
        self._given = {os.fsdecode(path): entry for path, entry in wanted.items()}
        self._marks = {path: mark for path, mark in self._marks.items() if path in self._given}
        self._marks |= dict.fromkeys(map(os.fsdecode, due))

    def take_and_undo(self) -> Manifest:
        """Lists an item's changes and undoes them. Nothing of the item may be running."""
        everything = self._walk(may_open_up=True)
        is_changed = self._is_changed(everything)
        made = self._describe(everything) if is_changed else {}
        difference = self._difference(everything, made) if is_changed else Manifest()
        try:
            for folder, kept in self._mount_points.items():
                for name in set(os.listdir(folder)) - kept:
                    trees.delete(folder, name)
            for path in self._litter:
                self._workspace.delete(path)
            if is_changed:
                self._undo(everything, made)
        except (OSError, RecursionError):
            self.is_spoiled = True
        self.is_spoiled |= bool(self.unreadable)
        return difference

    def _difference(self, everything: list[ScannedFile], made: dict[str, Entry]) -> Manifest:
        given = changes.by_path(self._given[path] for path in made if path in self._given)
        after = changes.by_path(
            changes.with_relative_link(each, self._workspace.work) for each in made.values()
        )
        changed = changes.changed_paths(after, given)
        # Python dates a folder by compiling a module in it, and that is not worth an upload for each item.
        for path in (changes.parent_of(os.fsencode(path)) for path in self._litter):
            if isinstance(given.get(path), Folder) and not changes.has_new_mode(after[path], given[path]):
                changed.discard(path)
        due = sorted(changes.with_folders(changed))
        entries = tuple(after.get(path) or self._given[os.fsdecode(path)] for path in due)
        missing = self._marks.keys() - {found.path for found in everything}
        unknown = tuple(f"{path}/" for path in self.unreadable)
        deleted = (self._given[path] for path in sorted(missing) if not f"{path}/".startswith(unknown))
        return Manifest(entries, obsolete=changes.obsolete_in((*given.values(), *deleted), after))

    def _undo(self, everything: list[ScannedFile], made: dict[str, Entry]) -> None:
        added = {path for path in made if path not in self._marks}
        touched = [(made[path], self._given[path]) for path in made if path not in added]
        folders = [given for now, given in touched if isinstance(now, Folder) and isinstance(given, Folder)]
        files = [
            (now, given)
            for now, given in touched
            if not isinstance(now, Folder) or not isinstance(given, Folder)
        ]
        is_whole = len(everything) - len(added) == len(self._marks)
        if is_whole and not any(changes.is_changed(now, given) for now, given in files):
            for path in added:
                if path.rpartition("/")[0] not in added:
                    self._workspace.delete(path)
            for folder in reversed(folders):
                trees.set_folder_attributes(self._workspace.work, folder)
        else:
            self._workspace.unpack(
                Manifest(tuple(self._given.values())), self._read, self._known.holds, keeps_downloads=True
            )
        if files or not is_whole:
            self._learn(self._walk(), ())

    def _walk(self, *, may_open_up: bool = False) -> list[ScannedFile]:
        def is_wanted(found: ScannedFile) -> bool:
            if self._marks.get(found.path) == _mark(found):
                return True
            if found.path not in self._given and self._workspace.is_a_cache(found):
                self._litter.append(found.path)
            elif trees.make_readable(found) if may_open_up else found.is_readable:
                return True
            else:
                self.unreadable.append(found.path)
            return False

        self.unreadable = []
        self._litter = []
        return list(self._workspace.walk(is_wanted, on_other=lambda found: self._litter.append(found.path)))

    def _is_changed(self, everything: list[ScannedFile]) -> bool:
        marks = self._marks
        return len(everything) != len(marks) or any(
            marks.get(each.path) != _mark(each) for each in everything
        )

    def _describe(self, everything: list[ScannedFile]) -> dict[str, Entry]:
        changed = (found for found in everything if self._marks.get(found.path) != _mark(found))
        entries = trees.with_hard_links((found, trees.describe(found, self._store.put)) for found in changed)
        return {os.fsdecode(entry.path): entry for entry in entries}

    def _learn(self, everything: list[ScannedFile], pids: Collection[int]) -> None:
        self._known.learn(
            ((found, self._given[found.path]) for found in everything), self._workspace.claim, pids
        )
        self._marks = {
            found.path: _mark(found) if not found.is_file or self._known.knows(found) else None
            for found in everything
        }


def _mark(found: ScannedFile) -> object:
    return (found.status.st_mode, found.status.st_mtime_ns) if found.is_folder else found.stamp
