"""Turns a folder into manifest entries, and entries back into a folder. No link is ever followed."""

import os
import stat
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from harvester_checkpoint import disk
from harvester_checkpoint.blobs import KeepChunk, ReadChunk, digest_of, read_exactly, split
from harvester_checkpoint.manifest import Entry, File, Folder, Link


class Found(NamedTuple):
    """Something on disk, and the path that it has in the tree."""

    path: str
    source: str
    status: os.stat_result

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.status.st_mode)

    @property
    def is_link(self) -> bool:
        return stat.S_ISLNK(self.status.st_mode)

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.status.st_mode)

    @property
    def is_readable(self) -> bool:
        return self.is_link or os.access(self.source, os.R_OK | (os.X_OK if self.is_folder else 0))


def walk(root: Path, wanted: Callable[[Found], bool] = lambda _: True, prefix: str = "") -> Iterator[Found]:
    """Files, links and folders, each after its parent. An unwanted folder is not entered."""
    pending = [(prefix, str(root))]
    while pending:
        parent, source = pending.pop()
        for name in sorted(os.listdir(source)):
            try:
                found = Found(parent + name, f"{source}/{name}", os.lstat(f"{source}/{name}"))
            except FileNotFoundError:
                continue
            if (found.is_file or found.is_link or found.is_folder) and wanted(found):
                yield found
                if found.is_folder:
                    pending.append((found.path + "/", found.source))


def describe(found: Found, keep: KeepChunk = digest_of) -> Entry:
    path = os.fsencode(found.path)
    if found.is_folder:
        return Folder(path)
    if found.is_link:
        return Link(path, os.fsencode(os.readlink(found.source)))
    with open(found.source, "rb") as file:
        return File(path, split(file, keep), found.status.st_mode & 0o777, max(0, found.status.st_mtime_ns))


def restore(root: Path, entries: Iterable[Entry], read: ReadChunk) -> None:
    """Makes a folder hold exactly these entries.

    Files are mended in place, so that a process that has one open sees the restored content.
    """
    wanted = {os.fsdecode(entry.path): entry for entry in entries}
    for found in list(walk(root)):
        entry = wanted.get(found.path)
        stays = isinstance(entry, Folder) if found.is_folder else isinstance(entry, File) and found.is_file
        if not stays:
            disk.remove(Path(found.source))
    for path, entry in wanted.items():
        write(root / path, entry, read)


def write(target: Path, entry: Entry, read: ReadChunk) -> None:
    """Creates one entry, or mends an existing file. The target's parent must be a real folder."""
    match entry:
        case Link():
            os.symlink(entry.target, os.fsencode(target))
        case Folder():
            if target.is_symlink() or not target.is_dir():
                target.mkdir()
        case File():
            _write_file(target, entry, read)


def _write_file(target: Path, entry: File, read: ReadChunk) -> None:
    if not target.is_symlink() and target.exists():
        target.chmod(0o600)
    with open(os.open(target, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+b") as file:
        for digest, offset, length in entry.blob.spans():
            if digest_of(file.read(length)) != digest:
                file.seek(offset)
                file.write(read_exactly(read, digest, length))
        file.truncate(entry.blob.size)
    target.chmod(entry.mode)
    os.utime(target, ns=(entry.mtime_ns, entry.mtime_ns))
