"""Collects editable packages and loose modules. They travel as they are now, and go on the PYTHONPATH."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from msgspec import Struct

from harvester.client import exclusions
from harvester.client.input_files import InputSelection
from harvester_checkpoint.store import trees
from harvester_checkpoint.store.trees import ScannedFile


class EditablePackage(Struct):
    """Says where the parts of an editable package are."""

    files: dict[str, str] = {}
    """This maps places in the job's folder of packages to the files or folders that go there."""
    folders: list[str] = []
    """All that can be imported from these folders belongs to the package."""
    modules: list[tuple[str, str]] = []
    """Each of these is a folder, and the name of one module or package in it."""


class LocalPackages:
    """The files of all the editable packages and loose modules that travel with one job."""

    def __init__(self, selection: InputSelection) -> None:
        self._selection = selection
        self.found: dict[str, ScannedFile] = {}
        """These are the files by their paths in the folder of packages, each after its parent."""
        self.paths: list[str] = []
        """These folders are inside the project. They travel with it, so the job imports its own copy."""

    def add(self, package: EditablePackage) -> None:
        for place, source in package.files.items():
            if os.path.exists(source):
                self._add(Path(source), place)
        for folder in map(Path, package.folders):
            for name in () if self._uses_own_copy(folder) else _importable_in(folder):
                self.add_importable(folder, name)
        for parent, name in package.modules:
            self.add_importable(Path(parent), name)

    def add_importable(self, folder: Path, name: str) -> None:
        """Adds a module or a package, given the folder that it is imported from."""
        if self._uses_own_copy(folder):
            return
        for path in (folder / name, *folder.glob(f"{name}.*")):
            if path.is_dir() or (path.suffix in (".py", ".so", ".pyd") and path.exists()):
                self._add(path, path.name)

    def _uses_own_copy(self, folder: Path) -> bool:
        """Has the job import from its own copy of a folder, if it has one. It has none of `.venv/src`."""
        folder = folder.resolve()
        if not folder.is_relative_to(self._selection.root):
            return False
        place = folder.relative_to(self._selection.root).as_posix()
        if place != "." and place not in self._selection.found:
            return False
        if place not in self.paths:
            self.paths.append(place)
        return True

    def _add(self, source: Path, place: str) -> None:
        source = source.resolve()
        for parent in map(str, reversed(PurePosixPath(place).parents[:-1])):
            self.found.setdefault(parent, ScannedFile(parent, str(source.parent), os.stat(source.parent)))
        self.found[place] = ScannedFile(place, str(source), os.stat(source))
        if source.is_dir():
            inside = trees.walk(
                source,
                lambda found: not (exclusions.is_clutter(found) or exclusions.is_secret(found)),
                f"{place}/",
            )
            self.found |= {found.path: found for found in inside}


def _importable_in(folder: Path) -> Iterator[str]:
    for path in folder.iterdir() if folder.is_dir() else ():
        name = path.name.partition(".")[0]
        is_package = path.is_dir() and not (path / "pyvenv.cfg").exists() and any(path.glob("**/*.py"))
        if name.isidentifier() and (is_package or path.suffix in (".py", ".so", ".pyd")):
            yield name
