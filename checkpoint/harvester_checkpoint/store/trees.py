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
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from harvester_checkpoint.store import paths, sparse
from harvester_checkpoint.store.blobs import (
    Blob,
    KeepChunk,
    ReadChunk,
    digest_of,
    join,
    read_exactly,
    split,
    split_bytes,
)
from harvester_checkpoint.store.manifest import Entry, File, Folder, Link

_SMALL_BYTES = 64 << 10
"""A file up to this size is read or written in one call, since a file object costs more than its data."""

Stamp = tuple[int, int, int, int, int]
Place = Callable[[File, str, int | None], bool]
"""Creates an entry's file, given its name and `dir_fd`, or returns False to have it written from chunks."""


class ScannedFile(NamedTuple):
    """A file, link or folder on disk, with the path that it has in the tree."""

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
    def is_other(self) -> bool:
        """This is true of a pipe, a socket or a device, which no manifest holds."""
        return not (self.is_file or self.is_link or self.is_folder)

    @property
    def mode(self) -> int | None:
        return None if sys.platform == "win32" else self.status.st_mode & 0o777

    @property
    def mtime_ns(self) -> int:
        return max(0, self.status.st_mtime_ns)

    @property
    def is_readable(self) -> bool:
        return self.is_link or os.access(self.source, os.R_OK | (os.X_OK if self.is_folder else 0))


def walk(
    root: Path,
    wanted: Callable[[ScannedFile], bool] = lambda _: True,
    prefix: str = "",
    on_other: Callable[[ScannedFile], None] = lambda _: None,
) -> Iterator[ScannedFile]:
    """Yields files, links and folders, each after its parent. An unwanted folder is not entered."""
    real_root = os.path.realpath(root)
    yield from walk_below(ScannedFile("", real_root, os.stat(real_root)), wanted, prefix, on_other)


def walk_below(
    top: ScannedFile,
    wanted: Callable[[ScannedFile], bool],
    prefix: str,
    on_other: Callable[[ScannedFile], None],
) -> Iterator[ScannedFile]:
    """Works as `walk` does, from a folder that has been found already."""
    pending = [(prefix, top)]
    while pending:
        parent, folder = pending.pop()
        above = os.path.join(folder.source, "")
        for name, status in _listing(folder):
            found = ScannedFile(parent + name, above + name, status)
            if found.is_other:
                on_other(found)
            elif wanted(found):
                yield found
                if found.is_folder:
                    pending.append((found.path + "/", found))


def look_up(root: str, path: str) -> ScannedFile | None:
    """Returns what lies at one path below a root whose links are resolved, or None if nothing does."""
    with contextlib.suppress(FileNotFoundError), paths.inside(root, path) as (name, parent):
        return ScannedFile(path, os.path.join(root, path), os.lstat(name, dir_fd=parent))
    return None


def describe(found: ScannedFile, keep: KeepChunk = digest_of) -> Entry:
    path = os.fsencode(found.path)
    if found.is_folder:
        return Folder(path, found.mode, found.mtime_ns)
    if found.is_link:
        return Link(path, os.fsencode(os.readlink(found.source)), found.mtime_ns)
    if found.status.st_size <= _SMALL_BYTES and (data := _read_if_small(found)) is not None:
        return file_entry(found, split_bytes(data, keep))
    with open(_open(found), "rb") as file:
        blob = sparse.split(file, keep) if sparse.has_holes(found.status) else split(file, keep)
    return file_entry(found, blob)


def file_entry(found: ScannedFile, blob: Blob) -> File:
    return File(os.fsencode(found.path), blob, found.mode, found.mtime_ns, sparse.has_holes(found.status))


def with_hard_links(described: Iterable[tuple[ScannedFile, Entry]]) -> tuple[Entry, ...]:
    """Returns the entries, with a `link_group` for the files that share an inode."""
    entries: list[Entry] = []
    by_inode: dict[tuple[int, int], dict[int, File]] = {}
    for found, entry in described:
        if isinstance(entry, File) and found.status.st_nlink > 1:
            by_inode.setdefault((found.status.st_dev, found.status.st_ino), {})[len(entries)] = entry
        entries.append(entry)
    for links in by_inode.values():
        if len(links) > 1:
            group = min(file.path for file in links.values())
            for index, file in links.items():
                entries[index] = replace(file, link_group=group)
    return tuple(entries)


def make_readable(found: ScannedFile) -> bool:
    """Opens up a file or folder that a job closed to its own account. Returns whether it can be read now."""
    if not found.is_readable:
        with contextlib.suppress(OSError, NotImplementedError):
            os.chmod(found.source, stat.S_IRWXU, follow_symlinks=False)
    return found.is_readable


def restore(
    root: Path,
    entries: Iterable[Entry],
    read: ReadChunk,
    holds: Callable[[ScannedFile, File], bool] = lambda *_: False,
    is_spared: Callable[[ScannedFile], bool] = lambda _: False,
    place: Place = lambda *_: False,
) -> None:
    """Makes a folder hold these entries, all belonging to its own owner, and nothing else that is not spared.

    Files are mended in place, so that a process that has one open sees the restored content. One that is
    known to be right already, as `holds` tells, is not read.
    """
    wanted = {os.fsdecode(entry.path): entry for entry in entries}
    paths.check_distinct(list(wanted))
    first_links, correct = _prune(root, wanted, holds, is_spared)
    write_entries(
        root, (entry for path, entry in wanted.items() if path not in correct), read, place, first_links
    )
    # Folders come last and innermost first, since filling one changes its date and needs it writable.
    for entry in reversed(wanted.values()):
        if isinstance(entry, Folder):
            set_folder_attributes(root, entry)


def write_entries(
    root: Path,
    entries: Iterable[Entry],
    read: ReadChunk,
    place: Place = lambda *_: False,
    first_links: Mapping[tuple[object, ...], str] = {},
) -> None:
    """Creates entries or mends files, and looks at nothing else. Folders get neither their modes nor dates.

    `first_links` gives a path for each `inode_key` that the folder holds already.
    """
    first_links = dict(first_links)
    owner = os.stat(root)
    is_anothers = sys.platform != "win32" and owner.st_uid != os.getuid()
    for folder, siblings in groupby(entries, lambda entry: entry.path.rpartition(b"/")[0]):
        with paths.folder_inside(root, os.fsdecode(folder) or ".") as opened:
            for entry in siblings:
                path = os.fsdecode(entry.path)
                name, parent = paths.within(opened, path.rpartition("/")[2])
                first = first_links.setdefault(entry.inode_key, path) if isinstance(entry, File) else path
                if first == path:
                    _write(name, entry, read, parent, place)
                else:
                    with paths.inside(root, first) as (source, beside), contextlib.suppress(FileExistsError):
                        os.link(source, name, src_dir_fd=beside, dst_dir_fd=parent, **paths.NOT_FOLLOWING)
                if sys.platform != "win32" and is_anothers:
                    os.chown(name, owner.st_uid, owner.st_gid, dir_fd=parent, follow_symlinks=False)


def set_folder_attributes(root: Path, folder: Folder) -> None:
    with paths.folder_inside(root, os.fsdecode(folder.path)) as opened:
        set_attributes(opened, folder.mode, folder.mtime_ns)


def delete(root: Path, path: str) -> None:
    """Deletes a file, a link or a whole folder below a root."""
    with paths.inside(root, path) as (name, parent):
        if not ScannedFile(path, name, os.lstat(name, dir_fd=parent)).is_folder:
            os.unlink(name, dir_fd=parent)
            return
        try:
            shutil.rmtree(name, dir_fd=parent)
        except PermissionError:
            _make_writable(root, path)
            for found in walk(root / path, lambda found: found.is_folder, f"{path}/"):
                _make_writable(root, found.path)
            shutil.rmtree(name, dir_fd=parent)


def make_link(name: Path | str, link: Link, parent: int | None = None) -> None:
    os.symlink(link.target, os.fsencode(name), dir_fd=parent)
    if link.mtime_ns is not None and sys.platform != "win32":
        os.utime(name, ns=(link.mtime_ns, link.mtime_ns), dir_fd=parent, follow_symlinks=False)


def _prune(
    root: Path,
    wanted: dict[str, Entry],
    holds: Callable[[ScannedFile, File], bool],
    is_spared: Callable[[ScannedFile], bool],
) -> tuple[dict[tuple[object, ...], str], set[str]]:
    """Deletes all that cannot be mended in place.

    Returns one remaining path for each `inode_key`, and the paths of the files that are right already.
    """
    first_links: dict[tuple[object, ...], str] = {}
    inode_keys: dict[int, tuple[object, ...]] = {}
    correct: set[str] = set()

    def has_the_right_links(found: ScannedFile, file: File) -> bool:
        if found.status.st_ino in inode_keys:
            return inode_keys[found.status.st_ino] == file.inode_key
        if first_links.setdefault(file.inode_key, found.path) != found.path:
            return False
        inode_keys[found.status.st_ino] = file.inode_key
        return True

    def stays(found: ScannedFile) -> bool:
        entry = wanted.get(found.path)
        if found.is_folder and isinstance(entry, Folder):
            if not found.status.st_mode & stat.S_IWUSR:
                _make_writable(root, found.path)
            return True
        if found.is_file and isinstance(entry, File) and has_the_right_links(found, entry):
            if holds(found, entry):
                correct.add(found.path)
            return True
        if entry or not is_spared(found):
            delete(root, found.path)
        return False

    for _ in walk(root, stays):
        pass
    return first_links, correct


def _make_writable(root: Path, folder: str) -> None:
    with paths.folder_inside(root, folder) as opened:
        os.chmod(opened, stat.S_IRWXU)


def _write(name: str, entry: Entry, read: ReadChunk, parent: int | None, place: Place) -> None:
    """Creates one entry, or mends an existing file."""
    match entry:
        case Link():
            make_link(name, entry, parent)
        case Folder():
            with contextlib.suppress(FileExistsError):
                os.mkdir(name, dir_fd=parent)
        case File():
            is_placed = place(entry, name, parent)
            is_small = entry.blob.size <= _SMALL_BYTES and not (entry.is_sparse or is_placed)
            if not (is_small and _create_small_file(name, entry, read, parent)):
                _write_file(name, entry, read, parent, is_placed=is_placed)


def _listing(folder: ScannedFile) -> list[tuple[str, os.stat_result]]:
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


def _open(found: ScannedFile) -> int:
    descriptor = os.open(found.source, os.O_RDONLY | paths.SAFE_OPEN_FLAGS)
    if not os.path.samestat(os.fstat(descriptor), found.status):
        os.close(descriptor)
        raise OSError(errno.ESTALE, "it was replaced while it was being read", found.path)
    return descriptor


def _read_if_small(found: ScannedFile) -> bytes | None:
    """Returns None if the file does not give exactly the bytes that its status has promised."""
    descriptor = _open(found)
    try:
        data = os.read(descriptor, found.status.st_size + 1)
    finally:
        os.close(descriptor)
    return data if len(data) == found.status.st_size else None


def _create_small_file(name: str, entry: File, read: ReadChunk, parent: int | None) -> bool:
    """Returns False if the file exists already, or has not been written whole."""
    try:
        descriptor = os.open(
            name, os.O_WRONLY | os.O_CREAT | os.O_EXCL | paths.SAFE_OPEN_FLAGS, 0o600, dir_fd=parent
        )
    except FileExistsError:
        return False
    try:
        if os.write(descriptor, b"".join(join(entry.blob, read))) < entry.blob.size:
            return False
        _set_file_attributes(name, descriptor, entry)
    finally:
        os.close(descriptor)
    return True


def _set_file_attributes(name: str, descriptor: int, entry: File) -> None:
    mode = 0o644 if entry.mode is None else entry.mode
    set_attributes(name if sys.platform == "win32" else descriptor, mode, entry.mtime_ns)


def _write_file(name: str, entry: File, read: ReadChunk, parent: int | None, *, is_placed: bool) -> None:
    flags = os.O_RDWR | os.O_CREAT | paths.SAFE_OPEN_FLAGS
    try:
        descriptor = os.open(name, flags, 0o600, dir_fd=parent)
    except PermissionError:  # The file is read-only.
        os.chmod(name, 0o600, dir_fd=parent, **paths.NOT_FOLLOWING)
        descriptor = os.open(name, flags, 0o600, dir_fd=parent)
    except OSError as error:
        if error.errno != errno.ETXTBSY:
            raise
        os.unlink(name, dir_fd=parent)  # It is the program of a process that was started early.
        descriptor = os.open(name, flags, 0o600, dir_fd=parent)
    with open(descriptor, "r+b") as file:
        old_size = os.fstat(descriptor).st_size
        for digest, offset, length in () if is_placed else entry.blob.spans():
            file.seek(offset)
            if offset >= old_size and entry.is_sparse:
                if digest != sparse.ZEROS_DIGEST:
                    sparse.write(file, read_exactly(read, digest, length))
            elif offset >= old_size or digest_of(file.read(length)) != digest:
                file.seek(offset)
                file.write(read_exactly(read, digest, length))
        file.truncate(entry.blob.size)
        _set_file_attributes(name, descriptor, entry)


def set_attributes(target: str | int, mode: int | None, mtime_ns: int | None) -> None:
    if mtime_ns is not None:
        os.utime(target, ns=(mtime_ns, mtime_ns))
    if mode is not None:
        os.chmod(target, mode)
