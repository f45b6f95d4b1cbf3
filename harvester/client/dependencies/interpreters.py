"""Finds the Python that would have run the job locally."""

import os
import shutil
import sys
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import msgspec

from harvester.errors import HarvesterError
from harvester.host.paths import python_in

_QUESTION = """
import sys
sys.path.pop(0)
import json, site
print(json.dumps(["%d.%d" % sys.version_info[:2], sys.prefix, sys.base_prefix, sys.path, site.USER_SITE]))
"""


class _Answer(NamedTuple):
    version: str
    prefix: str
    base_prefix: str
    path: list[str]
    user_site: str | None


class Interpreter:
    """One of the submitter's Pythons. It is started only if something has to be asked of it."""

    def __init__(self, executable: str, *, is_chosen: bool = False) -> None:
        self.executable = executable
        self.is_chosen = is_chosen
        """The job names it, or it is that of the active or the project's virtual environment."""

    @property
    def version(self) -> str:
        return self._answer.version

    @property
    def path(self) -> list[str]:
        return self._answer.path

    @property
    def virtual_prefix(self) -> Path | None:
        return Path(self._answer.prefix) if self._answer.prefix != self._answer.base_prefix else None

    @property
    def identity(self) -> object:
        """Tells it from other Pythons. Outside a virtual environment, its path may be a pyenv shim."""
        executable = os.path.abspath(self.executable)
        is_virtual = (Path(executable).parent.parent / "pyvenv.cfg").exists()
        return executable, self.is_chosen, None if is_virtual else self._answer

    @property
    def defining_paths(self) -> list[Path]:
        """Lists the files and folders that change if it is replaced, or a package is added or removed."""
        sites = (each for each in (*self.path, self._answer.user_site) if each and each.endswith("-packages"))
        return [Path(self.executable), Path(self._answer.prefix, "pyvenv.cfg"), *map(Path, sites)]

    @cached_property
    def _answer(self) -> _Answer:
        import subprocess

        try:
            asked = subprocess.run(
                [self.executable, "-E", "-c", _QUESTION], stdin=subprocess.DEVNULL, capture_output=True
            )
            return msgspec.json.decode(asked.stdout.splitlines()[-1], type=_Answer)
        except (OSError, ValueError, IndexError):
            raise HarvesterError(
                f"your Python, {self.executable}, does not start; mend it, or use --python"
            ) from None


def candidates(named: str | None, project: Path) -> list[Interpreter]:
    """Returns the named Python, or an active or project one, or else both `python3` and Harvester's own."""
    if named:
        return [Interpreter(named, is_chosen=True)]
    for prefix in (os.environ.get("VIRTUAL_ENV"), project / ".venv", project / "venv"):
        if prefix and (python := python_in(Path(prefix))).exists():
            return [Interpreter(str(python), is_chosen=True)]
    # On Windows, `python3` is usually a stub that opens the Store.
    found = shutil.which("python3") or shutil.which("python") if sys.platform != "win32" else None
    return [Interpreter(executable) for executable in dict.fromkeys(filter(None, (found, sys.executable)))]
