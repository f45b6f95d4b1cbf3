"""Takes a command's changes out of a batch worker's folder, so that the next finds it as the job gave it.

The work is in proportion to what the command has touched, wherever a `FileWatch` can tell that.
"""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import cast

from harvester.jobs import changes
from harvester_agent.runner.batch.file_watch import FileWatch
from harvester_agent.runner.batch.workdir_diff import Scan, WorkdirDiffer
from harvester_agent.runner.extra_attributes import remove_extra_attributes
from harvester_agent.runner.workspace import Workspace
from harvester_checkpoint.store import trees
from harvester_checkpoint.store.blobs import ReadChunk
from harvester_checkpoint.store.manifest import Entry, File, Folder, Manifest
from harvester_checkpoint.store.trees import ScannedFile

_NO_CHANGE = Manifest()


class WorkdirReset:
    """Resets the folder, the home and the scratch folders. No command may be running while it is called."""

    def __init__(self, workspace: Workspace, differ: WorkdirDiffer, read: ReadChunk) -> None:
        """`read` gives the chunks of the entries that the folder was given."""
        self.has_failed = False
        """The folder could not be made as it was, so no other command may run in it."""
        self._workspace = workspace
        self._differ = differ
        self._read = read
        self._watch = FileWatch()
        self._given_status = workspace.top().status
        """This has the owner and the group that the folder and its files were given."""
        self._mount_points: dict[Path, set[str]] = {}
        self._is_all_watched = False
        """The home is empty and no alias has a folder, so every change makes an event."""
        self._begin()

    def note_mount_points(self) -> None:
        """Call this once the sandbox stands, and before any command has run in it."""
        folders = self._workspace.temporary, self._workspace.shared_memory
        self._mount_points = {folder: set(os.listdir(folder)) for folder in folders}
        self._watch_other_folders()

    def take_and_undo(self) -> Manifest:
        """Lists a command's changes and undoes them."""
        touched = self._watch.take_touched()
        if not os.path.samestat(self._workspace.top().status, self._top.status):
            touched = None  # Without a sandbox, a command can replace the folder itself.
        elif touched == set() and self._is_all_watched:
            return _NO_CHANGE
        scan = self._differ.scan(None if touched is None else _inside_folder(touched), may_open_up=True)
        made = self._differ.describe(scan) if scan.suspects else {}
        is_changed = bool(made or scan.missing)
        difference = self._differ.difference(scan, made) if is_changed else _NO_CHANGE
        try:
            self._delete_litter(scan)
            self._remove_extra_attributes(scan)
            if (is_changed or scan.litter) and not self._undo_one_by_one(scan, made):
                self._unpack_again()
            elif touched is None and self._watch.is_open:
                self._begin()
            self._workspace.create_aliases()
            if touched and touched != _inside_folder(touched):
                self._watch_other_folders()  # One of them may have been replaced.
            self._is_all_watched = not (os.listdir(self._workspace.home) or self._workspace.alias_folders())
            self._watch.take_touched()  # These events are the agent's own.
        except (OSError, RecursionError):
            self.has_failed = True
        self.has_failed |= bool(self._differ.unreadable)
        return difference

    def close(self) -> None:
        self._watch.close()

    def _begin(self) -> None:
        """Learns and watches all of the folder, which must be as it was given."""
        self._top = self._workspace.top()
        self._watch.watch_only([self._top, *self._in_folder(self._differ.learn_given())])
        self._watch_other_folders()

    def _watch_other_folders(self) -> None:
        self._is_all_watched = False
        self._watch.add(self._other_folders())

    def _other_folders(self) -> list[ScannedFile]:
        """Returns the top of the home and of each scratch folder, under a path that no file has."""
        folders = map(str, (self._workspace.home, *self._mount_points))
        return [ScannedFile(f"/{folder}", folder, os.lstat(folder)) for folder in folders]

    def _delete_litter(self, scan: Scan) -> None:
        for folder, kept in self._mount_points.items():
            for name in set(os.listdir(folder)) - kept:
                trees.delete(folder, name)
        for path in scan.litter:
            self._workspace.delete(path)

    def _remove_extra_attributes(self, scan: Scan) -> None:
        """Takes every folder that was seen, since a folder's status does not show its extended attributes."""
        for top in (self._workspace.top(), *self._other_folders()):
            remove_extra_attributes(top, self._given_status)
        for found in (*(each for each in scan.seen if each.is_folder), *scan.suspects):
            if found.path in self._differ.given:
                remove_extra_attributes(found, self._given_status)

    def _undo_one_by_one(self, scan: Scan, made: dict[str, Entry]) -> bool:
        """Puts back only what has changed. Returns False if the whole folder must be unpacked again."""
        given = self._differ.given
        changed = {path for path in made if path in given and changes.is_changed(made[path], given[path])}
        folders = {path for path in changed if isinstance(made[path], Folder) and self._is_folder(path)}
        files = scan.missing | (changed - folders)
        if any(map(self._workspace.is_at_home, folders)) or not all(map(self._can_be_written_alone, files)):
            return False
        added = made.keys() - given.keys()
        # A large file is mended in place, since little of it may have changed.
        plain = {found.path for found in scan.suspects if found.is_file and found.status.st_nlink == 1}
        mendable = {path for path in files & plain if isinstance(given[path], File)}
        unwanted = added | (files - scan.missing - mendable)
        work = self._workspace.work
        try:
            for path in unwanted:
                if _parent_of(path) not in unwanted:
                    self._workspace.delete(path)
            if files:
                trees.write_entries(work, [given[path] for path in sorted(files)], self._read)
        except PermissionError:  # Its folder is read-only.
            return False
        # Writing and deleting have changed the dates of these folders, even if the command had kept them.
        parents = {_parent_of(path) for path in (*files, *added, *scan.litter)} & given.keys()
        folders |= {path for path in filter(self._is_folder, parents) if not self._workspace.is_at_home(path)}
        for path in sorted(folders, reverse=True):
            trees.set_folder_attributes(work, cast(Folder, given[path]))
        restored = files | folders
        intact = [found for found in scan.suspects if found.path in given and found.path not in restored]
        if present := [*intact, *self._workspace.look_up(restored)]:
            self._differ.learn_again(present)
            self._watch.add(self._in_folder(present))
        return True

    def _is_folder(self, path: str) -> bool:
        return isinstance(self._differ.given[path], Folder)

    def _can_be_written_alone(self, path: str) -> bool:
        is_hard_link = changes.link_group_of(self._differ.given[path]) is not None
        return not (is_hard_link or self._is_folder(path) or self._workspace.is_at_home(path))

    def _unpack_again(self) -> None:
        self._workspace.unpack(
            Manifest(tuple(self._differ.given.values())),
            self._read,
            lambda found, _: self._differ.is_unchanged(found),
            keeps_downloads=True,
        )
        self._begin()

    def _in_folder(self, files: Iterable[ScannedFile]) -> Iterator[ScannedFile]:
        """Leaves out the home's files. They are few, so they are all looked at after each command."""
        return (found for found in files if not self._workspace.is_at_home(found.path))


def _inside_folder(touched: set[str]) -> set[str]:
    return {path for path in touched if not path.startswith("/")}


def _parent_of(path: str) -> str:
    return path.rpartition("/")[0]
