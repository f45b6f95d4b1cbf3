"""A copy of Harvester's job-side code for guests to see, so that it works in any Python."""

import shutil
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from harvester.model import JobSpec
from harvester_checkpoint import disk

IMPORTABLE = "importable"
LIBRARIES = "libraries"
"""Not on a job's path: the runtime loads these privately, so that a job can have versions of its own."""

_CONTENTS = {IMPORTABLE: ("harvester", "harvester_checkpoint"), LIBRARIES: ("cloudpickle", "dill")}
_RESUME_SCRIPT = "harvester_checkpoint/frames/resume_script.py"


def install(folder: Path) -> Path:
    disk.remove(folder)
    for shelf, packages in _CONTENTS.items():
        for package in packages:
            found = find_spec(package)
            assert found is not None and found.origin is not None
            unneeded = shutil.ignore_patterns("tests", "cli", "client", "verify", "executor")
            shutil.copytree(Path(found.origin).parent, folder / shelf / package, ignore=unneeded)
    shutil.copy(folder / IMPORTABLE / "harvester_checkpoint" / "sitecustomize.py", folder / IMPORTABLE)
    return folder


def python_arguments(command: Sequence[str]) -> list[str]:
    """Of a command that is a script, or starts with `python`."""
    return list(command if command[0].endswith(".py") else command[1:])


def worker_arguments(spec: JobSpec, installed: Path, line: str) -> list[str]:
    """An executor's command holds its Python's version, and the folders to import from."""
    if spec.takes_calls:
        start = "from harvester.crew.calls import main; main()"
        return ["-P", "-c", start, line, str(installed / LIBRARIES), *spec.command[1:]]
    start = "import sys; sys.path.append(sys.argv.pop()); from harvester.crew.commands import main; main()"
    return ["-I", "-S", "-c", start, line, str(installed / IMPORTABLE)]


def resuming_arguments(command: Sequence[str], installed: Path) -> list[str]:
    """The interpreter's own flags, and then what loads the job's frames in place of its script."""
    flags: list[str] = []
    words = iter(python_arguments(command))
    for word in words:
        if not word.startswith("-") or word in ("-", "--"):
            break
        end = next((place for place, letter in enumerate(word) if letter in "cmWX"), None)
        if word.startswith("--"):
            flags += (word, next(words, ""))
        elif end is not None and word[end] in "cm":
            flags += [word[:end]] * (end > 1)
            break
        else:
            flags += (word, next(words, "")) if end == len(word) - 1 else (word,)
    # `-P`, so that the modules beside that script hide none of Python's.
    return [*flags, "-P", str(installed / IMPORTABLE / _RESUME_SCRIPT)]
