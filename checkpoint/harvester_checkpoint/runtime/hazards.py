"""Finds what a `harvester.state()` checkpoint cannot carry. Such a job is not saved, and is told why."""

import io
import os
import stat
import sys
from typing import Any

from harvester_checkpoint.runtime import descriptors, files

_COMPRESSORS = ("gzip", "bz2", "lzma", "zipfile")
_LAST_STANDARD_STREAM = 2
_SQLITE_HEADER = b"SQLite format 3"
_HARMLESS_ENDINGS = ("-wal", "-shm", "-journal", ".lock")
_SYSTEM_FOLDERS = ("/dev/", "/proc/", "/sys/")


def check(streams: list[Any], first_folder: str, work_folder: str, temporary_folder: str, home: str) -> None:
    if os.getcwd() != first_folder:
        raise RuntimeError(
            "the script has changed folder inside its loop; change back before each safe point"
        )
    for stream in streams:
        # From Python 3.12 a closed gzip file leaves a raw helper behind, which never counts as closed.
        if (module := type(stream).__module__) in _COMPRESSORS and not isinstance(stream, io.RawIOBase):
            raise RuntimeError(f"a {module} file is open for writing; close it before each safe point")
    if set(files.writers_in(streams, temporary_folder)) - set(files.writers_in(streams, work_folder)):
        raise RuntimeError(
            "a temporary file is open, and its position would be lost; keep it in the job's folder"
        )
    if files.writers_in(streams, home) and home != temporary_folder:
        raise RuntimeError("a file under $HOME is open for writing; keep it in the job's folder")
    if (sqlite3 := sys.modules.get("sqlite3")) and any(
        map(_is_mid_transaction, files.instances_of(sqlite3.Connection))
    ):
        raise RuntimeError("an SQLite transaction is open; commit before each safe point")


def check_descriptors(streams: list[Any], home: str, flag: str) -> None:
    """Refuses a file that compiled code is writing. Its buffers and its position are out of reach."""
    of_python = {stream.fileno() for stream in streams if type(stream) is io.FileIO}
    caches = os.path.join(home, ".")
    for descriptor in descriptors.all_open().keys() - of_python:
        if descriptor <= _LAST_STANDARD_STREAM or not stat.S_ISREG(os.fstat(descriptor).st_mode):
            continue
        path = descriptors.path_of(descriptor)
        if path.startswith((*_SYSTEM_FOLDERS, caches)) or path.endswith(_HARMLESS_ENDINGS):
            continue
        if not os.path.exists(path) or os.path.samefile(path, flag):
            continue
        if descriptors.writes_in_place(descriptor) and not _is_sqlite(descriptor) and not _is_mapped(path):
            raise RuntimeError(
                f"{os.path.basename(path)} is open for writing outside Python's file objects, as by HDF5, "
                "and may be incomplete; open it to append inside the loop, "
                "and close it before each safe point"
            )


def _is_sqlite(descriptor: int) -> bool:
    """Recognises a database, which is whole between transactions."""
    if sys.platform == "win32" or "sqlite3" not in sys.modules:
        return False
    try:
        # Opening the file a second time would release SQLite's locks on it.
        return os.pread(descriptor, len(_SQLITE_HEADER), 0) in (_SQLITE_HEADER, b"")
    except OSError:
        return False


def _is_mapped(path: str) -> bool:
    """Recognises a file that is written through memory, and so has neither a buffer nor a position."""
    if sys.platform == "linux":
        with open("/proc/self/maps", "rb") as mappings:
            return b" " + os.fsencode(path) + b"\n" in mappings.read()
    maps = files.instances_of(getattr(sys.modules.get("numpy"), "memmap", None))
    return any(each.filename and os.path.realpath(each.filename) == path for each in maps)


def _is_mid_transaction(connection: object) -> bool:
    try:
        return bool(getattr(connection, "in_transaction", False))
    except sys.modules["sqlite3"].ProgrammingError:
        return False  # It is closed.
