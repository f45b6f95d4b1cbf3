"""Keeps a deposed leader from deleting or replacing files in the folder that it shares with its successor.

Looking at the lease first would not do, since a process can be paused between the look and the deed. So each
leader has a folder named for its epoch, and deletes or replaces a file only by a rename into or out of that
folder. A successor removes the older folders before it reads anything, and from then on the file system
itself refuses their renames.
"""

import os
from pathlib import Path

from harvester.host.log_file import FileChanges
from harvester_checkpoint.store import disk
from harvester_coordinator.storage.opening import EPOCHS_FOLDER


class FolderFence(FileChanges):
    """The only way in which a leader with standbys deletes or replaces a stored file."""

    def __init__(self, data: Path, epoch: int) -> None:
        self._own = data / EPOCHS_FOLDER / str(epoch)
        self._own.mkdir(mode=0o700, parents=True)
        for other in list(self._own.parent.glob("[0-9]*")):
            if int(other.name) < epoch:
                disk.remove(other.rename(self._scratch()))
            elif int(other.name) > epoch:  # This leader was paused before it had made its folder.
                disk.remove(self._own)
                return

    def remove(self, path: Path) -> None:
        try:
            path.rename(self._scratch()).unlink()
        except FileNotFoundError:
            self._own.stat()  # This raises if it is the leader's folder that has gone, and not the file.

    def replace(self, path: Path, data: bytes, *, durable: bool) -> None:
        scratch = self._scratch()
        try:
            scratch.touch(0o600)
            scratch.write_bytes(data)
            if durable:
                disk.sync(scratch)
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
        if durable:
            disk.sync(path.parent)

    def _scratch(self) -> Path:
        return self._own / os.urandom(8).hex()
