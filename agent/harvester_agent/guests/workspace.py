"""The folder that a guest works in. It has one path on every machine, so paths in its state stay true."""

import errno
import os
import time
from collections.abc import Callable
from pathlib import Path

from harvester.model import RunKey
from harvester_checkpoint import control, disk, trees
from harvester_checkpoint.blobs import Blob, KeepChunk, ReadChunk, join, split
from harvester_checkpoint.manifest import Entry, Manifest

ROOT = Path("/var/tmp")
_RINGS_MAX = 1000


class Workspace:
    def __init__(self, key: RunKey) -> None:
        self.path = ROOT / f"harvester-{key.home}-{key.job}-{key.task}"
        self.work = self.path / control.WORK_FOLDER
        self.temporary = self.path / "tmp"
        self.stdin = self.path / "stdin"
        self.bell = self.path / "bell"
        self._claim = self.path / f"attempt-{key.attempt}"
        self._memory = self.path / control.MEMORY_FILE
        self._flag = self.path / control.FLAG_FILE

    @property
    def is_ours(self) -> bool:
        """Where agents share a host, a later attempt may have taken the folder over."""
        return self._exists_for_this_account() and self._claim.exists()

    def create(self, libraries: Path) -> None:
        if self._exists_for_this_account():
            self._dislodge()
            aside = disk.scratch_beside(self.path)
            self.path.rename(aside)
            disk.remove(aside)
        self.path.mkdir(mode=0o700)
        self._claim.touch()
        self.work.mkdir()
        self.temporary.mkdir()
        self.stdin.touch()
        os.mkfifo(self.bell)
        self._flag.write_bytes(b"\0")
        (self.path / control.LIBRARIES_LINK).symlink_to(libraries)

    def remove(self) -> None:
        if self.is_ours:
            disk.remove(self.path)

    def raise_flag(self) -> None:
        with open(self._flag, "r+b") as flag:
            flag.write(b"\1")

    def unpack(self, manifest: Manifest, read: ReadChunk) -> None:
        self._check_ours()
        trees.restore(self.work, manifest.entries, read)
        for path, blob in ((self.stdin, manifest.stdin), (self._memory, manifest.memory)):
            if blob is not None:
                with open(path, "wb") as file:
                    file.writelines(join(blob, read))

    def pack(self, keep: KeepChunk, *, with_memory: bool, on_unreadable: Callable[[str], None]) -> Manifest:
        def wanted(found: trees.Found) -> bool:
            if not (readable := found.is_readable):
                on_unreadable(found.path)
            return readable and found.name != "__pycache__"

        entries: tuple[Entry, ...] = tuple(
            trees.describe(found, keep) for found in trees.walk(self.work, wanted)
        )
        memory: Blob | None = None
        if with_memory:
            with open(self._memory, "rb") as file:
                memory = split(file, keep)
        self._check_ours()
        return Manifest(entries, memory=memory)

    def drop_memory(self) -> None:
        self._memory.unlink(missing_ok=True)

    def _dislodge(self) -> None:
        """Ends an earlier attempt of another agent on this host, which could write here by the full path."""
        for _ in range(_RINGS_MAX):
            try:
                with open(os.open(self.bell, os.O_WRONLY | os.O_NONBLOCK), "wb", buffering=0) as bell:
                    bell.write(b"!")
            except OSError:
                return  # No warden holds the other end any more.
            time.sleep(0.01)
        raise OSError(errno.EBUSY, "an earlier attempt still runs in the job's folder")

    def _check_ours(self) -> None:
        if not self.is_ours:
            raise OSError(errno.ENOENT, "the job's folder was removed")

    def _exists_for_this_account(self) -> bool:
        return not self.path.is_symlink() and self.path.is_dir() and self.path.stat().st_uid == os.getuid()
