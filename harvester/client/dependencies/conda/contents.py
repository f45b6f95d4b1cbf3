"""Describes what a conda environment holds, in one form for all the sources that it may be read from."""

import os
import platform
import re
import sys
import urllib.parse
from collections.abc import Collection

from msgspec import Struct

from harvester.errors import HarvesterError

_SYSTEMS = {"darwin": "osx", "win32": "win"}
_MACHINES = {"x86_64": "64", "amd64": "64"}


class Archive(Struct, frozen=True, array_like=True):
    """One conda package. Its address may hold a login, or name variables that do."""

    url: str
    sha256: str = ""
    md5: str = ""
    kept_at: str = ""
    """The tool that installed it has left a copy at this path, unless that has been cleaned up."""
    needs_python: bool = False

    @property
    def file(self) -> str:
        return urllib.parse.unquote(self.url.rpartition("/")[2])

    @property
    def subdir(self) -> str:
        return os.path.basename(os.path.dirname(self.url))

    @property
    def name(self) -> str:
        return self.file.rsplit("-", 2)[0]

    @property
    def version(self) -> str:
        return "".join(self.file.rsplit("-", 2)[1:2])

    @property
    def is_python_package(self) -> bool:
        """Where its dependencies are not known, its build tells, such as `py312h5f1_0` or `pyhd8e_0`."""
        has_such_a_build = re.search(r"py[\dh_][^-]*$", self.file) is not None
        return self.name not in ("python", "python_abi") and (self.needs_python or has_such_a_build)


class LockedWheel(Struct, frozen=True):
    """A Python package in a lock file of conda-lock's or pixi's."""

    name: str
    version: str
    location: str
    """This is the address of a file or a repository, or a path from the lock file's folder."""
    sha256: str = ""


class Contents(Struct, frozen=True):
    subdir: str
    archives: tuple[Archive, ...]
    variables: dict[str, str] = {}
    scripts: tuple[str, ...] = ()
    """These are the texts of the user's own activation scripts."""
    prefix: str = ""
    """The environment is installed in this folder, or would be."""
    conda_made: frozenset[str] | None = None
    """For an environment that was read from its folder, these `.dist-info` folders are conda's own."""
    requirements: tuple[str, ...] = ()
    """These lines of a requirements file ask for Python packages besides."""
    locked_wheels: tuple[LockedWheel, ...] = ()
    index_options: tuple[str, ...] = ()
    """These lines of a requirements file say where the locked Python packages came from."""

    @property
    def python(self) -> str | None:
        """Returns the minor version of its Python, if it has one."""
        versions = (archive.version for archive in self.archives if archive.name == "python")
        return next((".".join(version.split(".")[:2]) for version in versions), None)


def own_subdir() -> str:
    """Returns conda's name for this machine's platform."""
    machine = platform.machine().lower()
    return f"{_SYSTEMS.get(sys.platform, sys.platform)}-{_MACHINES.get(machine, machine)}"


def choose_subdir(offered: Collection[str], file_name: str) -> str:
    """Chooses this machine's platform, or else Linux, or else the first that a file is for."""
    for subdir in (own_subdir(), "linux-64", *offered):
        if subdir in offered:
            return subdir
    raise HarvesterError(f"{file_name} is for no platform; lock it again")


def subdir_of(archives: Collection[Archive], otherwise: str = "") -> str:
    """Returns the platform that most of these packages were built for."""
    subdirs = [each.subdir for each in archives if each.subdir.startswith(("linux-", "osx-", "win-"))]
    return max(set(subdirs), key=subdirs.count, default=otherwise or own_subdir())
