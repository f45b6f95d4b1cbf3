"""Fills a task's scratch folder from the job's files, and moves its outputs back among them.

The scratch folder lies in the guest's `/tmp`. So every checkpoint holds it, and no result does.
"""

import errno
import posixpath
import stat
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise

from harvester.model.task_setup import Scratch, TaskSetup
from harvester_agent.runner.task_files.guest_folder import GuestFolder

FOLDER = "harvester-scratch"
ERRORS_OF_THE_TASK = frozenset(
    (
        *(errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ENOTEMPTY, errno.ENAMETOOLONG),
        *(errno.EINVAL, errno.ELOOP, errno.EXDEV, errno.ENXIO, errno.EACCES, errno.EPERM, errno.ETXTBSY),
    )
)
"""These come from what a task names or has done. Any other error is a fault of the machine."""
_EXECUTABLE = 0o111


def no_such_file(place: str) -> OSError:
    return OSError(errno.ENOENT, "the job has no such file", place)


def fill(scratch: Scratch, work: GuestFolder, temporary: GuestFolder) -> None:
    temporary.make_folders(FOLDER)
    for place, name in scratch.inputs:
        try:
            source = work.resolve(place)
        except FileNotFoundError:
            raise no_such_file(place) from None
        added_mode = _EXECUTABLE if name == scratch.executable else 0
        for inner, copy in _make_way(work, source, temporary, _inside(name)):
            work.copy(inner, temporary, copy, added_mode)


def collect(setup: TaskSetup, temporary: GuestFolder, work: GuestFolder) -> list[str]:
    """Returns the outputs that could not be brought back, each with the reason unless it was never made."""
    scratch = setup.scratch
    assert scratch is not None
    remaps = {posixpath.normpath(name): place for name, place in scratch.remaps}
    names = list(_new_or_changed(scratch, temporary, work)) if scratch.outputs is None else scratch.outputs
    lost = []
    sources = {}
    for name in names:
        try:
            sources[name] = temporary.resolve(_inside(name))
        except OSError as error:
            lost.append(_with_reason(name, error))
    # Moving is free, but a file that two outputs lead to must be there for both.
    tops = sorted(f"{source}/" for source in sources.values())
    are_overlapping = any(later.startswith(top) for top, later in pairwise(tops))
    for name, source in sources.items():
        landing_name = posixpath.basename(name)
        usual = posixpath.join(setup.folder, landing_name).rstrip("/")
        place = remaps.get(posixpath.normpath(name), remaps.get(landing_name, usual))
        deliver = temporary.copy if are_overlapping else temporary.move
        try:
            for inner, landing in _make_way(temporary, source, work, place):
                remapped = remaps.get(inner.removeprefix(f"{FOLDER}/")) if inner != source else None
                if remapped:
                    work.make_folders(posixpath.dirname(remapped))
                deliver(inner, work, remapped or landing)
        except OSError as error:
            lost.append(_with_reason(name, error))
    return lost


def _make_way(folder: GuestFolder, top: str, other: GuestFolder, other_top: str) -> Iterator[tuple[str, str]]:
    """Makes the folders for a copy of a file or a tree, and yields each file's place with its copy's."""
    other.make_folders(posixpath.dirname(other_top))
    for place, status in folder.walk(top):
        copy = (other_top + place.removeprefix(top)).lstrip("/")
        if stat.S_ISDIR(status.st_mode):
            other.make_folders(copy)
        elif stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
            yield place, copy


def _new_or_changed(scratch: Scratch, temporary: GuestFolder, work: GuestFolder) -> Iterator[str]:
    """Yields the files at the top that differ in size or date from the inputs, whose copies kept both."""
    given = {posixpath.normpath(name): place for place, name in scratch.inputs}
    merged = [place for place, name in scratch.inputs if posixpath.normpath(name) == "."]
    with suppress(OSError):
        for name in temporary.names_in(FOLDER):
            now = _size_and_date(temporary, _inside(name))
            originals = [given[name]] if name in given else [f"{place}/{name}" for place in merged]
            marks = {_size_and_date(work, place) for place in originals}
            if now and now not in marks and name != scratch.executable:
                yield name


def _size_and_date(folder: GuestFolder, place: str) -> tuple[int, int] | None:
    """Returns None unless the place leads to a plain file."""
    with suppress(OSError):
        status = folder.status(folder.resolve(place))
        if stat.S_ISREG(status.st_mode):
            return status.st_size, status.st_mtime_ns
    return None


def _inside(name: str) -> str:
    return posixpath.normpath(f"{FOLDER}/{name}")


def _with_reason(name: str, error: OSError) -> str:
    if error.errno not in ERRORS_OF_THE_TASK:
        raise error
    return name if error.errno == errno.ENOENT else f"{name} ({error.strerror})"
