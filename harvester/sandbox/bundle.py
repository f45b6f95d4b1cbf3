"""Copies Harvester's job-side code to a folder that guests can see, so that it works in any Python."""

import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec
from pathlib import Path

import harvester_checkpoint
from harvester.model import Calls, JobSpec

IMPORTABLE = "importable"
LIBRARIES = "libraries"
"""This folder is not on a job's path.

The runtime loads from it privately, so a job keeps its own versions.
"""

_CONTENTS = {IMPORTABLE: ("harvester", "harvester_checkpoint"), LIBRARIES: ("cloudpickle", "dill")}
_UNNEEDED_FOLDERS = {"tests", "cli", "client", "executor"}
_RESUME_SCRIPT = "harvester_checkpoint/frames/resume_script.py"


def install(folder: Path) -> Path:
    """Writes only what has changed, so that an agent can start again on a full disk."""
    _compile_job_side()
    originals = {folder / name: original for name, original in _originals()}
    for parent, _, names in os.walk(folder):
        for stale in {Path(parent, name) for name in names}.difference(originals):
            stale.unlink()
    for copy, original in originals.items():
        if not (copy.exists() and _size_and_date(copy) == _size_and_date(original)):
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.unlink(missing_ok=True)
            shutil.copy2(original, copy)
    return folder


def _compile_job_side() -> None:
    """Caches bytecode, as an import would. Most of this code runs only in sandboxes, where it cannot."""
    for package in (Path(harvester_checkpoint.__file__).parent, Path(__file__).parent):
        if os.access(package, os.W_OK) and not sys.dont_write_bytecode:
            for source in package.rglob("*.py"):
                SourceFileLoader(source.stem, str(source)).get_code(source.stem)


def _originals() -> Iterator[tuple[Path, Path]]:
    """Yields each file's place in the copy, and the file."""
    for top, packages in _CONTENTS.items():
        for package in packages:
            found = find_spec(package)
            assert found is not None and found.origin is not None
            root = Path(found.origin).parent
            for parent, folders, names in os.walk(root):
                folders[:] = set(folders) - _UNNEEDED_FOLDERS
                place = Path(top, package, Path(parent).relative_to(root))
                # Another process may be writing bytecode, under a temporary name.
                finished = (name for name in names if ".pyc." not in name)
                yield from ((place / name, Path(parent, name)) for name in finished)
    yield (
        Path(IMPORTABLE, "sitecustomize.py"),
        Path(harvester_checkpoint.__file__).with_name("sitecustomize.py"),
    )


def _size_and_date(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def python_arguments(command: Sequence[str]) -> list[str]:
    """Returns the interpreter's arguments, for a command that is a script or starts with `python`."""
    return list(command if command[0].endswith(".py") else command[1:])


def worker_arguments(spec: JobSpec, installed: Path, pipe: str) -> list[str]:
    """Returns the arguments that start a batch worker.

    An executor's command names its Python and its folders.
    """
    if isinstance(spec.kind, Calls):
        start = "from harvester.sandbox.workers.calls import main; main()"
        return ["-P", "-c", start, pipe, str(installed / LIBRARIES), *spec.command[1:]]
    start = (
        "import sys; sys.path.append(sys.argv.pop()); "
        "from harvester.sandbox.workers.commands import main; main()"
    )
    return ["-I", "-S", "-c", start, pipe, str(installed / IMPORTABLE)]


def resuming_arguments(arguments: Sequence[str], installed: Path) -> list[str]:
    """Keeps the interpreter's own flags, and replaces the script by the one that loads the job's frames."""
    flags: list[str] = []
    words = iter(arguments)
    for word in words:
        if not word.startswith("-") or word in ("-", "--"):
            break
        end = next((place for place, letter in enumerate(word) if letter in "cmWX"), None)
        if word.startswith("--"):
            flags += (word, next(words, ""))
        elif end is not None and word[end] in "cm":
            if end > 1:
                flags.append(word[:end])
            break
        else:
            flags += (word, next(words, "")) if end == len(word) - 1 else (word,)
    # With `-P`, the modules beside that script hide none of Python's.
    return [*flags, "-P", str(installed / IMPORTABLE / _RESUME_SCRIPT)]
