"""Makes delivered files survive a power cut."""

import errno
import os
import stat
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harvester_checkpoint.store import disk

_FLUSHES_AT_ONCE = 16
"""A file system commits the flushes that wait together in one step, which is many times faster."""
_CANNOT_BE_FLUSHED = {errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG}
_CANNOT_BE_FLUSHED |= {errno.EACCES, errno.EPERM, errno.EINVAL, errno.ENOTSUP}
"""The file does not exist, is closed to its owner, or lies on a file system that has no flush for it."""


def flush(paths: Collection[Path]) -> None:
    """Flushes these files and folders, and their names."""
    with ThreadPoolExecutor(_FLUSHES_AT_ONCE, "flushing") as threads:
        list(threads.map(_flush_one, {*paths, *(path.parent for path in paths)}))


def _flush_one(path: Path) -> None:
    try:
        mode = os.lstat(path).st_mode
        if stat.S_ISREG(mode) or stat.S_ISDIR(mode):  # Opening a named pipe would wait for a writer.
            disk.sync(path)
    except OSError as error:
        if error.errno not in _CANNOT_BE_FLUSHED:
            raise OSError(error.errno, error.strerror, path) from error
