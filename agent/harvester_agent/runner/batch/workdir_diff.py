"""Finds what has changed in a batch worker's folder."""

import os
import sys
import time
from collections.abc import Collection, Iterable

from msgspec import Struct, field

from harvester.jobs import changes
from harvester.protocol.transfer import Transfer
from harvester_agent.runner.file_hash_cache import FileHashCache
from harvester_agent.runner.workspace import Workspace
from harvester_checkpoint.store import trees
from harvester_checkpoint.store.chunks import ChunkStore
from harvester_checkpoint.store.manifest import Entry, Folder, Manifest
from harvester_checkpoint.store.trees import ScannedFile

_SETTLED_S = 2.0


class Scan(Struct):
    """What a look at the folder, or at a part of it, has found."""

    seen: list[ScannedFile] = field(default_factory=list)
    suspects: list[ScannedFile] = field(default_factory=list)
    """These are new, or their status does not prove that they are as they were."""
    missing: set[str] = field(default_factory=set)
    litter: list[str] = field(default_factory=list)
    """These never travel. A pipe is such, and so is compiled Python."""


class WorkdirDiffer:
    """Compares the folder with the entries that it was given, and reads only files whose status is new."""

    def __init__(self, workspace: Workspace, store: ChunkStore, entries: Iterable[Entry]) -> None:
        """The folder must hold the `entries`. Call `learn_given` before anything runs in it."""
        self.given = {os.fsdecode(entry.path): entry for entry in entries}
        self.unreadable: list[str] = []
        """The last scan had to leave these out."""
        self._workspace = workspace
        self._store = store
        self._marks: dict[str, object] = {}
        """A path is unchanged while its status gives this mark. It has None if no status would prove that."""
        self._given_at_home: set[str] = set()

    def scan(self, touched: Collection[str] | None = None, *, may_open_up: bool = False) -> Scan:
        """Looks at the home and at these paths of the folder, or without them at everything."""

        def is_wanted(found: ScannedFile) -> bool:
            if self.is_unchanged(found):
                return True
            if found.path not in self.given and self._workspace.is_a_cache(found):
                scan.litter.append(found.path)
            elif trees.make_readable(found) if may_open_up else found.is_readable:
                return True
            else:
                self.unreadable.append(found.path)
            return False

        def note_litter(found: ScannedFile) -> None:
            scan.litter.append(found.path)

        def is_new(folder: ScannedFile) -> bool:
            return not isinstance(self.given.get(folder.path), Folder)

        scan = Scan()
        self.unreadable = []
        if touched is None:
            scan.seen += self._workspace.walk(is_wanted, note_litter)
            expected = set(self._marks)
        else:
            scan.seen += self._workspace.walk_only(touched, is_new, is_wanted, note_litter)
            expected = self._given_at_home.union(path for path in touched if path in self._marks)
        scan.suspects = [found for found in scan.seen if not self.is_unchanged(found)]
        scan.missing = expected.difference(found.path for found in scan.seen)
        return scan

    def is_unchanged(self, found: ScannedFile) -> bool:
        return self._marks.get(found.path) == _mark(found)

    def describe(self, scan: Scan) -> dict[str, Entry]:
        """Reads and stores the suspects."""
        described = ((found, trees.describe(found, self._store.put)) for found in scan.suspects)
        return {os.fsdecode(entry.path): entry for entry in trees.with_hard_links(described)}

    def difference(self, scan: Scan, made: dict[str, Entry]) -> Manifest:
        """Lists the changes, given what `describe` has returned."""
        given = changes.by_path(self.given[path] for path in made if path in self.given)
        after = changes.by_path(
            changes.with_relative_link(each, self._workspace.work) for each in made.values()
        )
        changed = changes.changed_paths(after, given)
        # Python dates a folder by compiling a module in it, and that is not worth an upload for each item.
        for path in (changes.parent_of(os.fsencode(path)) for path in scan.litter):
            if isinstance(given.get(path), Folder) and not changes.has_new_mode(after[path], given[path]):
                changed.discard(path)
        due = sorted(changes.with_folders(changed))
        entries = tuple(after.get(path) or self.given[os.fsdecode(path)] for path in due)
        unknown = tuple(f"{path}/" for path in self.unreadable)
        deleted = (self.given[path] for path in sorted(scan.missing) if not f"{path}/".startswith(unknown))
        return Manifest(entries, obsolete=changes.obsolete_in((*given.values(), *deleted), after))

    def learn_given(self) -> list[ScannedFile]:
        """Notes that the whole folder is as it was given, and returns its files."""

        def is_wanted(found: ScannedFile) -> bool:
            return found.path in self.given and (not found.is_folder or found.is_readable)

        everything = list(self._workspace.walk(is_wanted))
        self._marks = {}
        self.learn_again(everything)
        self._given_at_home = set(filter(self._workspace.is_at_home, self._marks))
        return everything

    def learn_again(self, files: list[ScannedFile], pids: Collection[int] = ()) -> None:
        """Notes that these files are as they were given."""
        known = FileHashCache()
        known.learn(((found, self.given[found.path]) for found in files), self._workspace.claim, pids)
        for found in files:
            self._marks[found.path] = _mark(found) if not found.is_file or known.knows(found) else None

    def may_have_changed(self) -> bool:
        try:
            scan = self.scan()
        except OSError:
            return True
        return bool(scan.suspects or scan.missing)

    def take(self, pids: Collection[int], *, for_good: bool) -> Manifest:
        """Lists the changes while these processes stand still.

        With `for_good`, later changes are counted from the present files.
        """
        scan = self.scan()
        made = self.describe(scan)
        difference = self.difference(scan, made)
        if for_good:
            self.given = {found.path: made.get(found.path) or self.given[found.path] for found in scan.seen}
            self._marks = {}
            self.learn_again(scan.seen, pids)
            if sys.platform != "linux":
                # Files that have not changed lately are trusted, so that no batch must read them all again.
                aged = (found for found in scan.seen if found.status.st_mtime < time.time() - _SETTLED_S)
                self._marks |= {found.path: _mark(found) for found in aged}
        return difference

    def apply(self, update: Manifest, transfer: Transfer) -> None:
        """Brings the folder up to date with an executor's own, between two calls."""
        given = changes.by_path(self.given.values())
        wanted = changes.updated(given, update)
        deleted = given.keys() - wanted.keys()
        due = changes.with_folders(changes.changed_paths(wanted, given) | deleted) & wanted.keys()
        entries = tuple(wanted[path] for path in sorted(due))
        transfer.download(Manifest(entries).chunks(), self._store)
        self._workspace.update(entries, deleted, self._store.get)
        self.given = {os.fsdecode(path): entry for path, entry in wanted.items()}
        self._marks = {path: mark for path, mark in self._marks.items() if path in self.given}
        self._marks |= dict.fromkeys(map(os.fsdecode, due))


def _mark(found: ScannedFile) -> object:
    return (found.status.st_mode, found.status.st_mtime_ns) if found.is_folder else found.stamp
