"""Deletes the files of a cache that have been unused for longest.

A cache may hold a million files, so the folders are listed twice and no list of them is kept in memory.
"""

import contextlib
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

_BLOCK_BYTES = 4096
_TICK_NS = 100_000_000

Folders = Mapping[Path, int]
"""This gives each folder of a cache, with the nanoseconds that are added to the age of the files in it."""


class _CachedFile(NamedTuple):
    path: str
    size_bytes: int
    used_at_tick: int
    is_in_use: bool
    """An attempt has a link to the file, so deleting it would free nothing."""


def space_for(size_bytes: int) -> int:
    """Returns the disk space that a file of this size takes."""
    return size_bytes + -size_bytes % _BLOCK_BYTES


def measure(folders: Folders) -> int:
    return sum(file.size_bytes for file in _list(folders))


def evict(folders: Folders, wanted_bytes: int) -> int:
    """Frees that much if it can, and returns what it has freed."""
    bytes_by_tick = Counter[int]()
    for file in _list(folders):
        if not file.is_in_use:
            bytes_by_tick[file.used_at_tick] += file.size_bytes
    due_by_tick = Counter[int]()
    for tick in sorted(bytes_by_tick):
        due_by_tick[tick] = min(wanted_bytes, bytes_by_tick[tick])
        wanted_bytes -= due_by_tick[tick]
    freed_bytes = 0
    for file in _list(folders):
        if due_by_tick[file.used_at_tick] > 0 and not file.is_in_use:
            with contextlib.suppress(OSError):
                os.unlink(file.path)
                due_by_tick[file.used_at_tick] -= file.size_bytes
                freed_bytes += file.size_bytes
                os.rmdir(os.path.dirname(file.path))  # This fails unless that was its last file.
    return freed_bytes


def _list(folders: Folders) -> Iterator[_CachedFile]:
    for folder, added_ns in folders.items():
        yield from _list_folder(str(folder), added_ns)


def _list_folder(folder: str, added_ns: int) -> Iterator[_CachedFile]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                yield from _list_folder(entry.path, added_ns)
                continue
            with contextlib.suppress(FileNotFoundError):
                status = os.lstat(entry.path)  # On Windows the listing does not count links.
                tick = (status.st_mtime_ns - added_ns) // _TICK_NS
                yield _CachedFile(entry.path, space_for(status.st_size), tick, status.st_nlink > 1)
