"""A guest's folders on this machine's disk.

The guest can write only inside `work`, `temporary` and `shared_memory`, and to two files in `control`. It
cannot replace any of those with a link, and what lies inside them is only ever reached through `trees`.
"""

import errno
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

from harvester.model import RunKey
from harvester_checkpoint import control, disk, trees
from harvester_checkpoint.blobs import Blob, KeepChunk, ReadChunk, join, split
from harvester_checkpoint.manifest import Manifest

ROOT = Path(os.environ["PROGRAMDATA"] if sys.platform == "win32" else "/var/tmp")
_RINGS_MAX = 1000


class Workspace:
    def __init__(self, key: RunKey) -> None:
        self.path = ROOT / f"harvester-{key.home}-{key.job}-{key.task}"
        self.work = self.path / "work"
        """The same on every machine, for guests that cannot be shown it at the submitter's path."""
        self.temporary = self.path / "tmp"
        self.shared_memory = self.path / "shm"
        self.packages = self.path / "packages"
        self.control = self.path / "control"
        self.stdin = self.control / "stdin"
        self.bell = self.path / "bell"
        self._claim = self.path / f"attempt-{key.attempt}"
        self._memory = self.control / control.MEMORY_FILE
        self._flag = self.control / control.FLAG_FILE

    @property
    def is_ours(self) -> bool:
        """Where agents share a host, a later attempt may have taken the folder over."""
        return self._exists_for_this_account() and self._claim.exists()

    def create(self) -> None:
        if self._exists_for_this_account():
            _ring(self.bell)
            aside = disk.scratch_beside(self.path)
            self.path.rename(aside)
            disk.remove(aside)
        self.path.mkdir(mode=0o700)
        for folder in (self.work, self.packages, self.control):
            folder.mkdir()
        for file in (self._claim, self.stdin, self._memory):
            file.touch()
        hang_bell(self.bell)
        self._flag.write_bytes(b"\0")

    def leave_brief(self, brief: control.Brief) -> None:
        (self.control / control.BRIEF_FILE).write_bytes(brief.encode())

    def clear_temporary(self) -> None:
        for folder in (self.temporary, self.shared_memory):
            disk.remove(folder)
            folder.mkdir()

    def remove(self) -> None:
        if self.is_ours:
            disk.remove(self.path)

    def raise_flag(self) -> None:
        with open(self._flag, "r+b") as flag:
            flag.write(b"\1")

    def unpack(self, manifest: Manifest, read: ReadChunk) -> None:
        self._check_ours()
        trees.restore(self.work, manifest.entries, read)
        if manifest.packages:
            trees.restore(self.packages, manifest.packages, read)
        for path, blob in ((self.stdin, manifest.stdin), (self._memory, manifest.memory)):
            if blob is not None:
                with open(path, "wb") as file:
                    file.writelines(join(blob, read))

    def pack(self, keep: KeepChunk, wanted: Callable[[trees.Found], bool], *, with_memory: bool) -> Manifest:
        files = trees.walk(self.work, lambda found: found.name != "__pycache__" and wanted(found))
        entries = tuple(trees.describe(found, keep) for found in files)
        memory: Blob | None = None
        if with_memory:
            with open(self._memory, "rb") as file:
                memory = split(file, keep)
        self._check_ours()
        return Manifest(entries, memory=memory)

    def drop_memory(self) -> None:
        os.truncate(self._memory, 0)

    def _check_ours(self) -> None:
        if not self.is_ours:
            raise OSError(errno.ENOENT, "the job's folder was removed")

    def _exists_for_this_account(self) -> bool:
        if self.path.is_symlink() or not self.path.is_dir():
            return False
        return sys.platform == "win32" or self.path.stat().st_uid == os.getuid()


def hang_bell(bell: Path) -> None:
    """Windows needs none: it will not move a folder that is in use."""
    if sys.platform != "win32":
        os.mkfifo(bell, 0o600)


def _ring(bell: Path) -> None:
    """Ends an earlier attempt of another agent on this host, which could write here by the full path."""
    if sys.platform != "win32":
        for _ in range(_RINGS_MAX):
            try:
                with open(os.open(bell, os.O_WRONLY | os.O_NONBLOCK), "wb", buffering=0) as rope:
                    rope.write(b"!")
            except OSError:
                return  # No warden holds the other end any more.
            time.sleep(0.01)
        raise OSError(errno.EBUSY, "an earlier attempt still runs in the job's folder")
