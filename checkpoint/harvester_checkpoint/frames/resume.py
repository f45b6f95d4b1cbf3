"""Loads a snapshot. Until the job's libraries are imported again, this imports nothing else."""

from __future__ import annotations

import marshal
import os
import sys

from harvester_checkpoint import control
from harvester_checkpoint.frames import clocks, scratch
from harvester_checkpoint.frames.libraries import parts
from harvester_checkpoint.runtime.image import Image

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from harvester_checkpoint.frames.job import Job

HEADER = b"harvester-frames 1 python %d.%d\n" % sys.version_info[:2]
_PREAMBLE, _CLOCKS, _OBJECTS = range(3)


def versions() -> dict[str, str]:
    """Returns the libraries' versions.

    Their objects are copied as they are, and fit only the same version.
    """
    packages = {name: module for name, module in list(sys.modules.items()) if "." not in name}
    found = {name: parts.namespace_of(module).get("__version__") for name, module in packages.items()}
    return {
        name: each for name, each in found.items() if type(each) is str and not name.startswith("harvester")
    }


def load(job: Job) -> Callable[[], object]:
    """Restores the job's imports and objects, and returns the function that continues the job."""
    try:
        with Image(job.channel.image) as image:
            _get_ready(job, image)
            go_on = _load_objects(job, image)
    except BaseException as error:
        job.channel.say(control.UNLOADABLE, f"{type(error).__name__}: {error}")
        os._exit(1)
    job.listen()
    job.channel.say(control.RESUMED)
    return go_on


def _get_ready(job: Job, image: Image) -> None:
    with image.open(_PREAMBLE) as file:
        if (header := file.readline(100)) != HEADER:
            raise ValueError(f"it was written as {header!r}, and this process reads {HEADER!r}")
        preamble = marshal.load(file)
        if preamble["temporary"] != job.temporary:
            raise ValueError(f"it needs its temporary folder at {preamble['temporary']}")
        scratch.restore(job.temporary, file)
    if preamble.get("home", job.temporary) == job.temporary:
        # A checkpoint that names no home is of a job whose files under `$HOME` lie in its temporary folder.
        job.imports.first_variables["HOME"] = job.temporary
    sys.argv[:], sys.orig_argv[:] = preamble["arguments"]
    _set_clocks(image)
    job.imports.repeat(preamble["imports"])
    job.imports.recreate(preamble["circumstances"])
    for name, version in versions().items():
        if preamble["versions"].get(name, version) != version:
            raise ValueError(f"it needs {name} {preamble['versions'][name]}, and this has {version}")


def _load_objects(job: Job, image: Image) -> Callable[[], object]:
    with job.imports.for_ourselves():
        from harvester_checkpoint.frames.heap import archive
        from harvester_checkpoint.runtime import files

        files.flush_all()  # What the imports wrote must land before the files are put back.
        # The agent may bring the rest of the image up to date before it answers.
        job.channel.say(control.HELLO)
        _set_clocks(image)
        go_on, calls = archive.read(image, _OBJECTS, job.imports.baseline)
    for function, *arguments in (each for each in calls if type(each) is tuple):  # Others were dropped.
        function(*arguments)
    files.flush_all()
    _set_clocks(image)
    return go_on  # type: ignore[no-any-return]


def _set_clocks(image: Image) -> None:
    with image.open(_CLOCKS) as file:
        clocks.go_on_from(marshal.load(file))
