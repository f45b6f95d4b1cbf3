"""Loads a snapshot. Until the job's libraries are imported again, this imports nothing else."""

from __future__ import annotations

import marshal
import os
import sys

from harvester_checkpoint import control
from harvester_checkpoint.frames import clocks, scratch
from harvester_checkpoint.frames.libraries import parts

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from io import BufferedIOBase

    from harvester_checkpoint.frames.job import Job

HEADER = b"harvester-frames 1 python %d.%d\n" % sys.version_info[:2]


def versions() -> dict[str, str]:
    """A library's objects are copied as they are, so they fit only the version that made them."""
    packages = {name: module for name, module in list(sys.modules.items()) if "." not in name}
    found = {name: parts.namespace_of(module).get("__version__") for name, module in packages.items()}
    return {
        name: each for name, each in found.items() if type(each) is str and not name.startswith("harvester")
    }


def load(job: Job) -> Callable[[], object]:
    """Returns what to call for the job to go on."""
    try:
        with open(job.line.memory, "rb") as file:
            go_on = _load(job, file)
    except BaseException as error:
        job.line.say(control.UNLOADABLE, f"{type(error).__name__}: {error}")
        os._exit(1)
    job.listen()
    job.line.say(control.RESUMED)
    return go_on


def _load(job: Job, file: BufferedIOBase) -> Callable[[], object]:
    if (header := file.readline(100)) != HEADER:
        raise ValueError(f"it was written as {header!r}, and this process reads {HEADER!r}")
    preamble = marshal.load(file)
    if preamble["temporary"] != job.temporary:
        raise ValueError(f"it needs its temporary folder at {preamble['temporary']}")
    sys.argv[:], sys.orig_argv[:] = preamble["arguments"]
    clocks.go_on_from(preamble["clocks"])
    scratch.restore(job.temporary, file)
    job.imports.repeat(preamble["imports"])
    job.imports.recreate(preamble["circumstances"])
    for name, version in versions().items():
        if preamble["versions"].get(name, version) != version:
            raise ValueError(f"it needs {name} {preamble['versions'][name]}, and this has {version}")

    with job.imports.for_ourselves():
        from harvester_checkpoint.frames.heap import archive
        from harvester_checkpoint.runtime import files

        files.flush_all()  # What the imports wrote must land before the files are put back.
        job.line.say(control.HELLO)
        go_on, calls = archive.read(file, job.imports.baseline)
    for function, *arguments in (each for each in calls if type(each) is tuple):  # Others were dropped.
        function(*arguments)
    files.flush_all()
    clocks.go_on_from(preamble["clocks"])
    return go_on  # type: ignore[no-any-return]
