"""Adds the user's own programs, their libraries and the stand-ins to the files that travel with a job."""

import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path, PurePosixPath

from harvester.client.commands.places import is_part_of_system
from harvester.client.input_files import InputSelection
from harvester.client.platform_detection import compiled_for, compiled_for_this_machine
from harvester.formatting.text import some_of
from harvester.host.paths import is_conda_prefix
from harvester.host.terminal import notice
from harvester.membership.member import MemberFolder
from harvester.model import OWN_LIBRARIES, OWN_PROGRAMS, SYSTEM_LIBRARIES, SystemLibrary
from harvester_checkpoint.store import disk
from harvester_checkpoint.store.blobs import digest_of
from harvester_checkpoint.store.trees import ScannedFile

_UNNAMED_PROGRAMS_MAX = 32
_PYTHON_LINE = re.compile(rb"#! */\S*/python[\d.]*\b")


class Sender:
    """Puts files into the job's folder of packages."""

    def __init__(self, selection: InputSelection, member: MemberFolder) -> None:
        self._selection = selection
        self._member = member

    @property
    def has_libraries(self) -> bool:
        return not self._selection.packages.keys().isdisjoint((OWN_LIBRARIES, SYSTEM_LIBRARIES))

    def add_program(self, program: Path, *, is_on_path: bool) -> str:
        """Returns the program's place. A script that names the submitter's Python gets the job's."""
        apart = f"{OWN_PROGRAMS}-{digest_of(bytes(program.parent))[:4].hex()}"
        place = f"{OWN_PROGRAMS if is_on_path else apart}/{program.name}"
        with open(program, "rb") as file:
            first_line = file.readline(1000)
            if _PYTHON_LINE.match(first_line):
                self.add_script(place, b"#!/usr/bin/env python\n" + file.read())
            else:
                self._add(place, program)
        return place

    def add_script(self, place: str, text: bytes) -> None:
        self._add(place, stored_script(text, self._member))

    def libraries_in(self, folders: Iterable[Path]) -> dict[str, str]:
        """Returns the places of the user's libraries that travel, by their paths in these folders."""
        places = [place for place in self._selection.packages if place.startswith(f"{OWN_LIBRARIES}/")]
        paths = {folder / os.path.basename(place): place for folder in folders for place in places}
        return {str(path): place for path, place in paths.items() if path.exists()}

    def add_libraries(
        self, named: Collection[Path], folders: Sequence[Path]
    ) -> tuple[tuple[SystemLibrary, ...], int]:
        """Sends what the named programs load, and what other compiled files in the folder do.

        Libraries are looked for in `folders` first.
        It returns the system's libraries among those, and the glibc that the named programs need.
        """
        if sys.platform != "linux":
            return (), 0
        programs = {Path(os.path.realpath(path)) for path in named if _is_compiled(path)}
        compiled = islice(compiled_for_this_machine(self._selection.found.values()), _UNNAMED_PROGRAMS_MAX)
        unnamed = sorted({Path(found.source) for found in compiled} - programs)
        if not (programs or unnamed):
            return (), 0
        from harvester.client.commands import libraries

        required = libraries.of(sorted(programs), folders)
        everything = libraries.of([*sorted(programs), *unnamed], folders) if unnamed else required
        of_the_system = []
        of_the_user = []
        for name, path in self._from_outside(everything.libraries):
            if is_part_of_system(path) and not any(map(is_conda_prefix, path.parents)):
                self._add(f"{SYSTEM_LIBRARIES}/{name}", path)
                versions = tuple(sorted(everything.versions.get(name, ())))
                glibc = everything.glibc.get(path, 0)
                of_the_system.append(SystemLibrary(name, versions, glibc, name in required.libraries))
            else:
                self._add(f"{OWN_LIBRARIES}/{name}", path)
                of_the_user.append(name)
                for alias in (alias for alias, file in everything.aliases.items() if file == path):
                    self._add_link(f"{OWN_LIBRARIES}/{alias}", name)
        if of_the_user:
            notice(f"sent with the programs that load them: {some_of(of_the_user)}")
        always_loaded = (*programs, *(everything.libraries[name] for name in of_the_user))
        return tuple(of_the_system), max((required.glibc.get(path, 0) for path in always_loaded), default=0)

    def _from_outside(self, libraries: dict[str, Path]) -> Iterator[tuple[str, Path]]:
        """A second copy of a library in the job's folder would hide one that the job has built anew."""
        travelling = {found.source for found in self._selection.found.values()}
        for name, path in libraries.items():
            if str(path) not in travelling and "site-packages" not in path.parts:
                yield name, path

    def _add_link(self, place: str, target: str) -> None:
        link = self._member.make("scripts") / f"{target}.link"
        with suppress(FileExistsError):
            link.symlink_to(target)
        self._selection.packages[place] = ScannedFile(place, str(link), link.lstat())

    def _add(self, place: str, file: Path) -> None:
        packages = self._selection.packages
        folder = self._member.make("scripts")
        for parent in map(str, reversed(PurePosixPath(place).parents[:-1])):
            packages.setdefault(parent, ScannedFile(parent, str(folder), os.stat(folder)))
        source = os.path.realpath(file)
        packages[place] = ScannedFile(place, source, os.stat(source))


def stored_script(text: bytes, member: MemberFolder) -> Path:
    """Returns an executable file that holds this text, from which it can be uploaded."""
    file = member.make("scripts") / digest_of(text)[:16].hex()
    if not os.access(file, os.X_OK):
        disk.write_atomically(file, text, durable=False)
        file.chmod(0o755)
    return file


def _is_compiled(path: Path) -> bool:
    return bool(os.access(path, os.R_OK) and compiled_for(ScannedFile(path.name, str(path), os.stat(path))))
