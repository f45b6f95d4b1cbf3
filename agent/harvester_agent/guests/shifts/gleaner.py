"""Finds what has changed in a shift's folder, and can make it as it was for the next item."""

import os
import shutil
import sys
import time
from collections.abc import Collection, Iterable
from pathlib import Path

from harvester.estate import by_path, is_news, with_folders
from harvester_agent.guests.known_files import KnownFiles
from harvester_agent.guests.workspace import Workspace
from harvester_checkpoint import paths, trees
from harvester_checkpoint.manifest import Entry, Folder, Manifest
from harvester_checkpoint.store import ChunkStore
from harvester_checkpoint.trees import Found

_SETTLED_S = 2.0


class Gleaner:
    def __init__(self, workspace: Workspace, store: ChunkStore, entries: Iterable[Entry]) -> None:
        self.unreadable: list[str] = []
        self.is_spoiled = False
        """The folder cannot be made as it was."""
        self._workspace, self._store, self._known = workspace, store, KnownFiles(store)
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

    def take(self, pids: Collection[int], *, for_good: bool) -> tuple[Entry, ...]:
        """While these processes stand still. `for_good` takes what is there now as given."""
        made = self._describe(everything := self._walk())
        news = _in_folders(entry for path, entry in made.items() if entry != self._given.get(path))
        if for_good:
            self._given = {
                found.path: made.get(found.path) or self._given[found.path] for found in everything
            }
            self._learn(everything, pids)
            if sys.platform != "linux":  # Better than reading every file at every hand.
                aged = (found for found in everything if found.status.st_mtime < time.time() - _SETTLED_S)
                self._marks |= {found.path: _mark(found) for found in aged}
        return news

    def take_and_undo(self) -> tuple[Entry, ...]:
        """While nothing of an item runs."""
        made = self._describe(everything) if self._is_changed(everything := self._walk()) else None
        try:
            for folder, kept in self._mount_points.items():
                _remove(folder, set(os.listdir(folder)) - kept)
            _remove(self._workspace.work, self._litter)
            if made is not None:
                self._undo(everything, made)
        except (OSError, RecursionError):
            self.is_spoiled = True
        self.is_spoiled |= bool(self.unreadable)
        return _in_folders(
            entry for path, entry in (made or {}).items() if is_news(entry, self._given.get(path))
        )

    def _undo(self, everything: list[Found], made: dict[str, Entry]) -> None:
        added = {path for path in made if path not in self._marks}
        touched = [found for found in everything if found.path in made and found.path not in added]
        self.is_spoiled |= any(
            found.is_folder and isinstance(self._given[found.path], Folder) for found in touched
        )
        self.is_spoiled |= any(found.is_file and found.status.st_nlink > 1 for found in touched)
        is_whole = len(everything) - len(added) == len(self._marks)
        if is_whole and all(made[found.path] == self._given[found.path] for found in touched):
            _remove(self._workspace.work, (path for path in added if path.rpartition("/")[0] not in added))
        else:
            self._workspace.unpack(Manifest(tuple(self._given.values())), self._store.get, self._known.holds)
        if touched or not is_whole:
            self._learn(self._walk(), ())

    def _walk(self) -> list[Found]:
        def is_wanted(found: Found) -> bool:
            is_litter = found.name == "__pycache__" and found.path not in self._given
            if not is_litter and (self._marks.get(found.path) == _mark(found) or found.is_readable):
                return True
            (self._litter if is_litter else self.unreadable).append(found.path)
            return False

        self.unreadable, self._litter = [], []
        work = self._workspace.work
        return list(trees.walk(work, is_wanted, on_other=lambda found: self._litter.append(found.path)))

    def _is_changed(self, everything: list[Found]) -> bool:
        marks = self._marks
        return len(everything) != len(marks) or any(
            marks.get(each.path) != _mark(each) for each in everything
        )

    def _describe(self, everything: list[Found]) -> dict[str, Entry]:
        changed = (found for found in everything if self._marks.get(found.path) != _mark(found))
        return {found.path: trees.describe(found, self._store.put) for found in changed}

    def _learn(self, everything: list[Found], pids: Collection[int]) -> None:
        self._known.learn(
            ((found, self._given[found.path]) for found in everything), self._workspace.claim, pids
        )
        self._marks = {
            found.path: _mark(found) if not found.is_file or self._known.knows(found) else None
            for found in everything
        }


def _in_folders(entries: Iterable[Entry]) -> tuple[Entry, ...]:
    known = by_path(entries)
    return tuple(known.get(path) or Folder(path) for path in sorted(with_folders(known)))


def _mark(found: Found) -> object:
    return found.status.st_mode if found.is_folder else found.stamp


def _remove(root: Path, inside: Iterable[str]) -> None:
    for path in inside:
        with paths.inside(root, path) as (name, parent):
            is_folder = Found(path, name, os.lstat(name, dir_fd=parent)).is_folder
            (shutil.rmtree if is_folder else os.unlink)(name, dir_fd=parent)
