"""Gives a guest the programs and libraries that its command needs, at the paths that its scripts name."""

import mmap
import os
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from harvester.formatting.text import some_of
from harvester.host.paths import SYSTEM_FOLDERS, programs_in
from harvester.model import (
    ACTIVATE_AGAIN,
    DEACTIVATE,
    OWN_LIBRARIES,
    OWN_PROGRAMS,
    STAND_INS,
    SYSTEM_LIBRARIES,
    EndReason,
    JobSpec,
    Programs,
    SystemLibrary,
)
from harvester_agent.environments.base import ProvidedEnvironment
from harvester_agent.errors import AttemptAborted
from harvester_agent.isolation.sandbox import SYSTEM_PATH
from harvester_agent.runner.workspace import Workspace
from harvester_checkpoint.store import disk

_LINKERS_CACHE = Path("/etc/ld.so.cache")
_LIBRARIES = "libraries"
_VIRTUAL_ENVIRONMENT = "venv"


def wanted_by(spec: JobSpec) -> Programs:
    return spec.environment.programs if spec.environment and spec.environment.programs else Programs()


def check_machine(spec: JobSpec, environment: ProvidedEnvironment) -> None:
    """Declines a job whose system programs or C library this machine lacks, so that another one takes it."""
    wanted = wanted_by(spec)
    built = [str(programs_in(each.source)) for each in (environment.prefix, environment.conda_prefix) if each]
    path = os.pathsep.join((*built, *filter(_is_seen_by_guests, wanted.path), SYSTEM_PATH))
    if missing := [
        name
        for name in wanted.system
        if not ((found := shutil.which(name, path=path)) and _may_tell(name, found))
    ]:
        raise AttemptAborted(EndReason.FAULT, f"it has no {some_of(missing)}")
    copies = (each.glibc for each in wanted.libraries if each.is_required and not _machine_has(each))
    if (needed := max(wanted.glibc, *copies, 0)) > (own := _glibc()):
        offered = f"has 2.{own}" if own else "has none"
        raise AttemptAborted(EndReason.FAULT, f"the job's programs need glibc 2.{needed}, and it {offered}")


class GuestPrograms:
    """The folders and links through which one guest finds its programs. All paths are the guest's own."""

    def __init__(
        self,
        spec: JobSpec,
        environment: ProvidedEnvironment,
        workspace: Workspace,
        *,
        folder: Path,
        packages: Path,
        control: Path,
    ) -> None:
        self._wanted = wanted_by(spec)
        self._at_home = spec.at_home
        self._submitters_folder = Path(spec.folder)
        self._environment = environment
        self._workspace = workspace
        self._folder = folder
        self._packages = packages
        self._control = control
        self.aliases = self._aliases()
        """This maps each path of the submitter's to what the job finds there."""

    def link(self) -> None:
        """Makes the links that lie in the guest's own folders. Its packages must have been unpacked."""
        self._link_libraries()
        if self._wanted.virtual_environments:
            self._make_virtual_environment()
        for name, place in self._at_home if sys.platform != "win32" else ():
            if not (Path(name).is_absolute() or ".." in Path(name).parts):
                self._workspace.add_alias(Path(name), self._folder / place, is_at_home=True)
        for alias, target in self.aliases.items():
            if self._is_in_folder(alias):
                self._workspace.add_alias(alias.relative_to(self._submitters_folder), target)
            is_elsewhere = not self._is_in_folder(alias) or self._is_in_folder(Path(self._wanted.home))
            if self._wanted.home and alias.is_relative_to(self._wanted.home) and is_elsewhere:
                self._workspace.add_alias(alias.relative_to(self._wanted.home), target, is_at_home=True)

    @property
    def first_on_path(self) -> list[Path]:
        wanted = self._wanted
        if wanted == Programs():
            return []
        in_folder = self._translated(wanted.path)
        return [self._packages / STAND_INS, self._packages / OWN_PROGRAMS, *in_folder]

    @property
    def system_path(self) -> list[str]:
        return [*filter(_is_seen_by_guests, self._wanted.path), SYSTEM_PATH]

    @property
    def library_path(self) -> list[Path]:
        copies = (
            [self._packages / OWN_LIBRARIES, self._control / _LIBRARIES] if self._wanted.has_libraries else []
        )
        return [*self._translated(self._wanted.library_path), *copies]

    def locate(self, program: str, shares: Sequence[str]) -> str:
        """Returns where the job has a program that its command names by the submitter's path."""
        if not os.path.dirname(program):
            return program  # A batch worker asks for every task, so the usual case is kept quick.
        path = Path(program)
        if not any(map(path.is_relative_to, shares)):
            for alias, target in self.aliases.items():
                if path.is_relative_to(alias):
                    return str(target / path.relative_to(alias))
        return program

    def _aliases(self) -> dict[Path, Path]:
        wanted = self._wanted
        prefix = self._environment.conda_prefix
        aliases = {Path(path): self._packages / place for path, place in wanted.files.items()}
        aliases |= {Path(path): self._control / _VIRTUAL_ENVIRONMENT for path in wanted.virtual_environments}
        aliases |= {Path(path): prefix.target for path in wanted.prefixes if prefix}
        # No link can be made inside another.
        outer = {parent for alias in aliases for parent in alias.parents}
        return {
            alias: target
            for alias, target in aliases.items()
            if alias.is_absolute()
            and ".." not in alias.parts
            and alias not in outer
            and sys.platform != "win32"
        }

    def _is_in_folder(self, path: Path) -> bool:
        return self._submitters_folder.is_absolute() and path.is_relative_to(self._submitters_folder)

    def _translated(self, folders: Sequence[str]) -> Iterator[Path]:
        for folder in filter(self._is_in_folder, map(Path, folders)):
            yield self._folder / folder.relative_to(self._submitters_folder)

    def _link_libraries(self) -> None:
        """The machine's own libraries suit its other programs, so a copy serves only where there is none."""
        folder = self._fresh_folder(_LIBRARIES)
        for library in self._wanted.libraries:
            if library.glibc <= _glibc() and not _machine_has(library):
                with suppress(FileExistsError):
                    (folder / library.name).symlink_to(self._packages / SYSTEM_LIBRARIES / library.name)

    def _make_virtual_environment(self) -> None:
        """Makes a folder of links that looks like the submitter's environment, with all of its commands."""
        environment = self._environment
        seen_at = Path(environment.interpreter).parent.parent
        source = environment.prefix.source if environment.prefix else seen_at
        folder = self._fresh_folder(_VIRTUAL_ENVIRONMENT)
        (commands := folder / "bin").mkdir()
        # The environment's other variables are set before the job starts.
        leaving = ":\n" if self._wanted.is_active else DEACTIVATE.format(variable="VIRTUAL_ENV")
        (commands / "activate").write_text(f"{ACTIVATE_AGAIN}\ndeactivate() {{\n{leaving}}}\n")
        for links, on_disk, target in (
            (folder, source, seen_at),
            (commands, source / "bin", seen_at / "bin"),
            (commands, self._workspace.packages / "bin", self._packages / "bin"),
        ):
            for name in os.listdir(on_disk) if on_disk.is_dir() and not on_disk.is_symlink() else ():
                with suppress(FileExistsError):
                    (links / name).symlink_to(target / name)

    def _fresh_folder(self, name: str) -> Path:
        disk.remove(folder := self._workspace.control / name)
        folder.mkdir()
        return folder


def _is_seen_by_guests(path: str) -> bool:
    return any(map(Path(os.path.normpath(path)).is_relative_to, SYSTEM_FOLDERS))


def _may_tell(name: str, found: str) -> bool:
    """A job must not learn which files exist where it cannot look."""
    return not os.path.dirname(name) or _is_seen_by_guests(found)


def _glibc() -> int:
    """Returns the minor version of this machine's glibc, or 0 if it has none."""
    if sys.platform == "linux":
        with suppress(ValueError, OSError):
            return int((os.confstr("CS_GNU_LIBC_VERSION") or "").split(".")[1])
    return 0


def _machine_has(library: SystemLibrary) -> bool:
    """Looks among the paths in the linker's cache, and for the names of the versions in the file."""
    with suppress(OSError, ValueError):
        pattern = rb"\0(/[^\0]*/%b)(?=\0)" % re.escape(library.name.encode())
        for path in re.findall(pattern, _LINKERS_CACHE.read_bytes()):
            with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                is_64_bit = content[4] == 2
                if is_64_bit and all(content.find(f"{each}\0".encode()) >= 0 for each in library.versions):
                    return True
    return False
