"""Tells to whom a file of the submitter's belongs: the system, an environment, or the user."""

import os
import sys
from pathlib import Path

from harvester.host.paths import SYSTEM_FOLDERS

_SYSTEM = (*SYSTEM_FOLDERS, Path("/snap"), Path("/System"))


def is_part_of_system(path: Path) -> bool:
    """On Windows no program travels from outside the folder, so all of them count."""
    return sys.platform == "win32" or any(map(path.is_relative_to, _SYSTEM))


def is_conda_prefix(folder: Path) -> bool:
    return os.path.isdir(folder / "conda-meta")


def environment_of(program: Path) -> Path | None:
    """Returns the virtual or conda environment among whose commands a file is."""
    prefix = program.parent.parent
    has_marks = is_conda_prefix(prefix) or os.path.isfile(prefix / "pyvenv.cfg")
    return prefix if has_marks and program.parent.name in ("bin", "condabin", "Scripts") else None


def conda_prefix_named(name: str) -> Path | None:
    """Returns the conda environment of this name or path."""
    return Path(name) if name and is_conda_prefix(Path(name)) else None
