"""Looks through the job's own folders, for what the agent's copy of them leaves out."""

import os
import re
import stat
import sys
from collections import deque
from collections.abc import Iterable, Sequence

assert sys.platform == "linux"

from harvester_checkpoint.process.image.records import SpecialFile

_OCTAL_ESCAPE = re.compile(rb"\\([0-7]{3})")


def is_within(path: str, folders: Iterable[str]) -> bool:
    return any(path == folder or path.startswith(folder.removesuffix("/") + "/") for folder in folders)


class OwnFolders:
    """Lists the folders at one instant, with the shallowest files first."""

    def __init__(self, roots: Sequence[str]) -> None:
        self.roots = roots
        self.paths: list[str] = list(roots)
        self.special_files: list[SpecialFile] = []
        self._by_inode: dict[int, str] = {}
        self._others = set(_mount_points()).difference(roots)
        pending = deque(roots)
        while pending:
            with os.scandir(pending.popleft()) as entries:
                pending += (entry.path for entry in entries if self._add(entry))

    def holds(self, path: str) -> bool:
        """Says whether a path is in one of the folders, and not in something else that is mounted there."""
        enclosing = (top for top in (*self.roots, *self._others) if is_within(path, [top]))
        return max(enclosing, key=len, default="") in self.roots

    def path_of(self, inode: int) -> str | None:
        """Finds a file by its number. All of the folders are on one file system."""
        path = self._by_inode.get(inode)
        return path or next((root for root in self.roots if os.stat(root).st_ino == inode), None)

    def _add(self, entry: os.DirEntry[str]) -> bool:
        """Notes an entry, and returns whether it is a folder to be entered."""
        if entry.path in self._others or entry.path in self.roots:
            return False
        self.paths.append(entry.path)
        self._by_inode[entry.inode()] = entry.path
        if entry.is_dir(follow_symlinks=False):
            return True
        if not (entry.is_file(follow_symlinks=False) or entry.is_symlink()):
            status = entry.stat()
            self.special_files.append(SpecialFile(entry.path, status.st_mode, status.st_mtime_ns))
        return False


def make_special_files(files: Iterable[SpecialFile], kind: int) -> None:
    """Makes the FIFOs, or the sockets. A socket that is there already has been bound again."""
    for path, mode, modified_ns in files:
        if stat.S_IFMT(mode) == kind:
            if not os.path.lexists(path):
                os.mknod(path, mode)
            os.chmod(path, stat.S_IMODE(mode))
            os.utime(path, ns=(modified_ns, modified_ns))


def _mount_points() -> Iterable[str]:
    with open("/proc/self/mounts", "rb") as mounts:
        escaped = [line.split(b" ")[1] for line in mounts]
    return (os.fsdecode(_OCTAL_ESCAPE.sub(lambda found: bytes([int(found[1], 8)]), each)) for each in escaped)
