"""Learns from Linux's inotify which files a task may have changed, so that no others need be looked at.

Each file has a watch of its own. A watch on its folder would miss a write through a hard link that has since
been deleted. Opening a file counts as touching it, because a write through a mapping makes no event, and the
event for closing the file may come after its process has gone.
"""

import contextlib
import ctypes
import os
import struct
import sys
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import ClassVar

from harvester_checkpoint.store.trees import ScannedFile

_IN_MODIFY = 0x2
_IN_ATTRIB = 0x4
_IN_OPEN = 0x20
_IN_MOVED_FROM = 0x40
_IN_MOVED_TO = 0x80
_IN_CREATE = 0x100
_IN_DELETE = 0x200
_IN_DELETE_SELF = 0x400
_IN_MOVE_SELF = 0x800
_IN_UNMOUNT = 0x2000
_IN_Q_OVERFLOW = 0x4000
_IN_DONT_FOLLOW = 0x2000000

_NAME_EVENTS = _IN_MOVED_FROM | _IN_MOVED_TO | _IN_CREATE | _IN_DELETE
_OWN_EVENTS = _IN_MODIFY | _IN_ATTRIB | _IN_DELETE_SELF | _IN_MOVE_SELF
_FILE_MASK = _IN_DONT_FOLLOW | _OWN_EVENTS | _IN_OPEN
_FOLDER_MASK = _IN_DONT_FOLLOW | _OWN_EVENTS | _NAME_EVENTS
_EVENT = struct.Struct("iIII")
"""An event holds its watch, its mask, a cookie, and the length of the name that follows it."""
_READ_BYTES = 1 << 16
_SERVICES_SHARE = 0.5
_PERSONS_SHARE = 0.1
"""The limits hold for a whole account. A person's editor and file sync may need most of them."""
_FIRST_PERSONS_UID = 1000


class FileWatch:
    """Watches files, links and folders, each under a path by which the caller knows it.

    Where inotify is missing, or its limits are reached, `take_touched` always answers that it does not know.
    """

    _open: ClassVar[set["FileWatch"]] = set()
    _lock = threading.Lock()
    _libc: ctypes.CDLL
    """This is set only on Linux."""

    def __init__(self) -> None:
        self._descriptor: int | None = None
        self._paths: dict[int, set[str]] = {}
        """This gives the paths of each watch. Hard links share one."""
        self._folders: set[str] = set()
        self._watches_reserved = 0
        if sys.platform == "linux":
            self._libc = ctypes.CDLL(None)

    @property
    def is_open(self) -> bool:
        return self._descriptor is not None

    def watch_only(self, files: list[ScannedFile]) -> None:
        """Watches these files in place of any earlier ones."""
        self._paths = {}
        self._folders = set()
        if not self._reserve(len(files)):
            self.close()
        self.add(files)

    def add(self, files: Iterable[ScannedFile]) -> None:
        """Watches files that have taken the place of earlier ones."""
        for found in files if self.is_open else ():
            mask = _FOLDER_MASK if found.is_folder else _FILE_MASK
            watch = self._libc.inotify_add_watch(self._descriptor, os.fsencode(found.source), mask)
            if watch < 0:
                self.close()
                return
            self._paths.setdefault(watch, set()).add(found.path)
            if found.is_folder:
                self._folders.add(found.path)

    def take_touched(self) -> set[str] | None:
        """Returns the paths that may have changed since the last call, or None if any may have.

        Of a new folder, only its own path is given. After None, `watch_only` must be called again.
        """
        touched: set[str] = set()
        is_complete = self.is_open
        for watch, mask, name in self._read_events():
            if mask & (_IN_Q_OVERFLOW | _IN_UNMOUNT):
                is_complete = False
            for path in self._paths.get(watch, ()):
                inner = f"{path}/{name}" if path and name else path or name
                touched.add(inner)
                if mask & _NAME_EVENTS:
                    touched.add(path)
                    # The paths of all that was inside a folder are wrong once it has been moved or replaced.
                    is_complete &= inner not in self._folders
            if mask & _IN_DELETE_SELF:
                self._paths.pop(watch, None)
        return touched if is_complete else None

    def close(self) -> None:
        with self._lock:
            self._open.discard(self)
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _reserve(self, watches: int) -> bool:
        """Opens inotify if need be. Returns whether it may have this many watches."""
        if sys.platform == "linux":
            with self._lock, contextlib.suppress(OSError):
                others = self._open - {self}
                watches_left = _allowed("watches") - sum(other._watches_reserved for other in others)
                if watches > watches_left or len(others) >= _allowed("instances"):
                    return False
                if self._descriptor is None:
                    if (descriptor := self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)) < 0:
                        return False
                    self._descriptor = descriptor
                self._watches_reserved = watches
                self._open.add(self)
                return True
        return False

    def _read_events(self) -> Iterator[tuple[int, int, str]]:
        """Yields the watch, the mask and the name of each event that is waiting."""
        with contextlib.suppress(BlockingIOError):
            while self._descriptor is not None:
                data = os.read(self._descriptor, _READ_BYTES)
                offset = 0
                while offset < len(data):
                    watch, mask, _, length = _EVENT.unpack_from(data, offset)
                    offset += _EVENT.size + length
                    yield watch, mask, os.fsdecode(data[offset - length : offset].rstrip(b"\0"))


def _allowed(what: str) -> int:
    is_a_persons = sys.platform == "linux" and os.getuid() >= _FIRST_PERSONS_UID
    share = _PERSONS_SHARE if is_a_persons else _SERVICES_SHARE
    return int(share * int(Path(f"/proc/sys/fs/inotify/max_user_{what}").read_text()))
