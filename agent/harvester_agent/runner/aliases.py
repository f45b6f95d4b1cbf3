"""Keeps the links that stand for the submitter's environment and programs, such as `.venv`, in a folder.

They are the agent's doing, so they are no part of a checkpoint or a result.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PurePosixPath

from harvester_checkpoint.store import trees
from harvester_checkpoint.store.manifest import Entry, Folder, Link
from harvester_checkpoint.store.trees import ScannedFile


class Aliases:
    def __init__(self, prefix: str = "") -> None:
        """A walk yields the folder's files under paths that start with `prefix`."""
        self._prefix = prefix
        self._targets: dict[str, str] = {}
        self._made_folders: set[str] = set()

    def add(self, place: Path, target: Path) -> None:
        if place.parts:
            self._targets[place.as_posix()] = str(target)

    def create(self, root: Path) -> None:
        """Makes each link whose place is free, with the folders that lead to it."""
        for place, target in self._targets.items():
            if (folders := self._way_to(root, place)) is not None:
                link = Link(os.fsencode(place), os.fsencode(target))
                trees.restore(root, (*folders, link), lambda _: b"", is_spared=lambda _: True)

    def hiding(self, wanted: Callable[[ScannedFile], bool]) -> Callable[[ScannedFile], bool]:
        """Makes a walk leave out the links, and the folders that were made for them and hold nothing else."""
        if not self._targets:
            return wanted
        return lambda found: (
            not self._covers(found.path.removeprefix(self._prefix), found.source) and wanted(found)
        )

    def own_folders(self) -> list[str]:
        """Returns the outermost of the folders that were made for the links."""
        return [each for each in self._made_folders if each.rpartition("/")[0] not in self._made_folders]

    def is_alias(self, root: Path, place: str) -> bool:
        return self._covers(place, f"{root}/{place}")

    def _covers(self, place: str, source: str) -> bool:
        with suppress(OSError):
            if place in self._targets:
                return os.readlink(source) == self._targets[place]
            if place in self._made_folders and not os.path.islink(source):
                return all(self._covers(f"{place}/{name}", f"{source}/{name}") for name in os.listdir(source))
        return False

    def _way_to(self, root: Path, place: str) -> list[Entry] | None:
        """Returns the folders above a place as they are, or None if something of the job's is in the way."""
        folders: list[Entry] = []
        for parent in map(str, reversed(PurePosixPath(place).parents[:-1])):
            if not os.path.lexists(root / parent):
                self._made_folders.add(parent)
                folders.append(Folder(os.fsencode(parent)))
            elif (found := ScannedFile(parent, str(root / parent), os.lstat(root / parent))).is_folder:
                folders.append(trees.describe(found))
            else:
                return None
        return None if os.path.lexists(root / place) else folders
