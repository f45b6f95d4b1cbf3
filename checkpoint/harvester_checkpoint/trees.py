"""Turns a folder into manifest entries, and entries back into a folder. No link is ever followed.

That holds even against a guest that swaps a folder for a link while we work: whatever is opened for reading
is checked to be what was listed, and writing goes through `paths.inside`.
"""

import contextlib
import errno
import os
import shutil
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from harvester_checkpoint import paths
from harvester_checkpoint.blobs import Blob, KeepChunk, ReadChunk, digest_of, read_exactly, split
from harvester_checkpoint.manifest import Entry, File, Folder, Link

Stamp = tuple[int, int, int, int, int]


class Found(NamedTuple):
    """Something on disk, and the path that it has in the tree."""

    path: str
    source: str
    status: os.stat_result

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def stamp(self) -> Stamp:
        status = self.status
        return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.status.st_mode) and not self.is_link

    @property
    def is_link(self) -> bool:
        if sys.platform == "win32" and self.status.st_reparse_tag == stat.IO_REPARSE_TAG_MOUNT_POINT:
            return True
        return stat.S_ISLNK(self.status.st_mode)

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.status.st_mode)

    @property
    def is_readable(self) -> bool:
        return self.is_link or os.access(self.source, os.R_OK | (os.X_OK if self.is_folder else 0))


def walk(
    root: Path,
    wanted: Callable[[Found], bool] = lambda _: True,
    prefix: str = "",
    on_other: Callable[[Found], None] = lambda _: None,
) -> Iterator[Found]:
    """Files, links and folders, each after its parent. An unwanted folder is not entered."""
    pending = [(prefix, Found("", os.path.realpath(root), os.stat(root)))]
    while pending:
        parent, folder = pending.pop()
        for name, status in _listing(folder):
            found = Found(parent + name, os.path.join(folder.source, name), status)
            if not (found.is_file or found.is_link or found.is_folder):
                on_other(found)
            elif wanted(found):
                yield found
                if found.is_folder:
                    pending.append((found.path + "/", found))


def describe(found: Found, keep: KeepChunk = digest_of) -> Entry:
    path = os.fsencode(found.path)
    if found.is_folder:
        return Folder(path)
    if found.is_link:
        return Link(path, os.fsencode(os.readlink(found.source)))
    with open(_open(found), "rb") as file:
        return file_entry(found, split(file, keep))


def file_entry(found: Found, blob: Blob) -> File:
    return File(
        os.fsencode(found.path),
        blob,
        found.status.st_mode & paths.MODE_BITS,
        max(0, found.status.st_mtime_ns),
    )


def restore(
    root: Path,
    entries: Iterable[Entry],
    read: ReadChunk,
    holds: Callable[[Found, File], bool] = lambda *_: False,
) -> None:
    """Makes a folder hold exactly these entries, all belonging to its own owner.

    Files are mended in place, so that a process that has one open sees the restored content. One that is
    known to be right already, as `holds` tells, is not read.
    """
    wanted = {os.fsdecode(entry.path): entry for entry in entries}
    paths.check_distinct(list(wanted))

    def stays(found: Found) -> bool:
        entry = wanted.get(found.path)
        if isinstance(entry, Folder) if found.is_folder else isinstance(entry, File) and found.is_file:
            if isinstance(entry, File) and holds(found, entry):
                del wanted[found.path]
            return True
        with paths.inside(root, found.path) as (name, parent):
            (shutil.rmtree if found.is_folder else os.unlink)(name, dir_fd=parent)
        return False

    for _ in walk(root, stays):
        pass
    owner = os.stat(root)
    for path, entry in wanted.items():
        with paths.inside(root, path) as (name, parent):
            write(name, entry, read, parent)
            if sys.platform != "win32" and owner.st_uid != os.getuid():
                os.chown(name, owner.st_uid, owner.st_gid, dir_fd=parent, follow_symlinks=False)


def write(target: Path | str, entry: Entry, read: ReadChunk, parent: int | None = None) -> None:
    """Creates one entry, or mends an existing file."""
    match entry:
        case Link():
            os.symlink(entry.target, os.fsencode(target), dir_fd=parent)
        case Folder():
            with contextlib.suppress(FileExistsError):
                os.mkdir(target, dir_fd=parent)
        case File():
            _write_file(target, entry, read, parent)


def _listing(folder: Found) -> list[tuple[str, os.stat_result]]:
    if sys.platform == "win32":
        return [
            (name, os.lstat(os.path.join(folder.source, name))) for name in sorted(os.listdir(folder.source))
        ]
    listing = []
    descriptor = _open(folder)
    try:
        for name in sorted(os.listdir(descriptor)):
            with contextlib.suppress(FileNotFoundError):
                listing.append((name, os.lstat(name, dir_fd=descriptor)))
    finally:
        os.close(descriptor)
    return listing


def _open(found: Found) -> int:
    descriptor = os.open(found.source, os.O_RDONLY | paths.NO_TRICKS)
    if not os.path.samestat(os.fstat(descriptor), found.status):
        os.close(descriptor)
        raise OSError(errno.ESTALE, "it was replaced while it was being read", found.path)
    return descriptor


def _write_file(target: Path | str, entry: File, read: ReadChunk, parent: int | None) -> None:
    flags = os.O_RDWR | os.O_CREAT | paths.NO_TRICKS
    try:
        descriptor = os.open(target, flags, 0o600, dir_fd=parent)
    except PermissionError:
        if sys.platform == "win32":
            os.chmod(target, 0o600)
        os.unlink(target, dir_fd=parent)  # It is read-only.
        descriptor = os.open(target, flags, 0o600, dir_fd=parent)
    with open(descriptor, "r+b") as file:
        for digest, offset, length in entry.blob.spans():
            if digest_of(file.read(length)) != digest:
                file.seek(offset)
                file.write(read_exactly(read, digest, length))
        file.truncate(entry.blob.size)
        written = target if sys.platform == "win32" else descriptor
        os.utime(written, ns=(entry.mtime_ns, entry.mtime_ns))
        os.chmod(written, entry.mode)
