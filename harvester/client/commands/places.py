"""Tells to whom a file of the submitter's belongs: the system, an environment, or the user."""

import os
import shutil
import sys
from pathlib import Path

from harvester.host.paths import SYSTEM_FOLDERS, is_conda_prefix

_SYSTEM = (*SYSTEM_FOLDERS, Path("/snap"), Path("/System"))
_VERSION_MANAGERS = ("pyenv", "rbenv", "nodenv", "asdf", "mise")


def is_part_of_system(path: Path) -> bool:
    """On Windows no program travels from outside the folder, so all of them count."""
    return sys.platform == "win32" or any(map(path.is_relative_to, _SYSTEM))


def environment_of(program: Path) -> Path | None:
    """Returns the environment, or the user's own installation of Python, among whose commands a file is."""
    prefix = program.parent.parent
    if program.parent.name not in ("bin", "condabin", "Scripts"):
        return None
    has_marks = is_conda_prefix(prefix) or os.path.isfile(prefix / "pyvenv.cfg") or _is_own_python(prefix)
    return prefix if has_marks else None


def behind_shim(program: Path, pyenv_version: str | None = None) -> Path | None:
    """Returns the program that a version manager's shim would run here, or else this program itself."""
    manager = program.parent.parent.name.lstrip(".")
    if program.parent.name != "shims" or manager not in _VERSION_MANAGERS:
        return program
    tool = shutil.which(manager) or program.parent.parent / "bin" / manager
    return _path_told_by([tool, "which", program.name], pyenv_version)


def pyenv_prefix_named(pyenv: Path, version: str) -> Path | None:
    """Returns the folder of one of pyenv's Pythons or virtual environments."""
    return _path_told_by([pyenv, "prefix"], version)


def _path_told_by(command: list[str | Path], pyenv_version: str | None) -> Path | None:
    import subprocess  # Few submissions need this.

    variables = os.environ | ({"PYENV_VERSION": pyenv_version} if pyenv_version else {})
    try:
        answer = subprocess.run(command, env=variables, capture_output=True, check=True).stdout
    except (OSError, ValueError, subprocess.CalledProcessError):
        return None
    return Path(os.fsdecode(answer.strip()))


def _is_own_python(prefix: Path) -> bool:
    """Recognises one such as pyenv's. A Python in `~/.local` shares its folders with other programs."""
    is_shared = is_part_of_system(prefix / "bin") or prefix in (Path.home(), Path.home() / ".local")
    return not is_shared and any(prefix.glob("lib/python3*/os.py"))


def conda_prefix_named(name: str) -> Path | None:
    """Returns the conda environment of this name or path."""
    from harvester.client.dependencies.conda import installed

    return installed.named(name, Path.cwd()) if name else None
