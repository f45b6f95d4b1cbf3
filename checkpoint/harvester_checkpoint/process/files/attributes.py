"""Carries what the agent's copy of the job's files lacks: extended attributes, and sticky and set-id bits."""

import contextlib
import os
import stat
import sys
from collections.abc import Iterable, Iterator

assert sys.platform == "linux"

from harvester_checkpoint.process.image.records import FileAttributes

_SPECIAL_BITS = stat.S_ISUID | stat.S_ISGID | stat.S_ISVTX


def save(paths: Iterable[str]) -> Iterator[FileAttributes]:
    for path in paths:
        mode = os.lstat(path).st_mode
        names: list[str] = []
        with contextlib.suppress(OSError):  # The file system has none.
            names = [name for name in os.listxattr(path, follow_symlinks=False) if name.startswith("user.")]
        if names or mode & _SPECIAL_BITS:
            yield FileAttributes(
                path, stat.S_IMODE(mode), tuple((name, os.getxattr(path, name)) for name in names)
            )


def restore(files: Iterable[FileAttributes]) -> None:
    for path, mode, extended in files:
        for name, value in extended:
            os.setxattr(path, name, value)
        os.chmod(path, mode)
