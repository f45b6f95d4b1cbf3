"""Keeps large files whole, so that a job can be given one without copying it.

Where the file system has reflinks, each job gets a clone of the kept file. Elsewhere a job gets the kept file
itself, by a rename, and gives it back only if it is unchanged. Either way no two jobs share an inode.
"""

import contextlib
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property, partial
from pathlib import Path

from harvester.host import paths
from harvester_agent.runner.cache.claims import Claims
from harvester_agent.runner.cache.eviction import space_for
from harvester_agent.runner.extra_attributes import has_extended_attributes
from harvester_checkpoint.store import disk, sparse
from harvester_checkpoint.store.blobs import Blob, ReadChunk, digest_of, join
from harvester_checkpoint.store.trees import ScannedFile

TRUSTED_NS = 86400 * 10**9
"""A kept file is not read before it is handed out, so it is used only this soon after it was verified."""
_FICLONE = 0x40049409
_SEAL = ".seal"


class WholeFiles:
    """Holds files by their user and content. Several with the same content serve jobs that run at once.

    A file comes with a seal, which records its times and the machine's boot. One that was changed since, or
    that a power cut may have damaged, no longer matches its seal and is deleted.
    """

    def __init__(self, folder: Path, workspaces: Path) -> None:
        self._workspaces = workspaces
        self._inside = folder / "files"
        self._aside = workspaces / f"harvester-files-{digest_of(os.fsencode(folder))[:8].hex()}"
        """A rename cannot cross mounts, so the files are here if the cache is on another one."""
        self._claims = Claims()

    def folders(self) -> list[Path]:
        is_aside_ours = paths.is_this_users(self._aside) and not self._aside.is_symlink()
        return [self._inside, self._aside] if is_aside_ours else [self._inside]

    def close(self) -> None:
        """Leaves nothing outside the agent's own folder."""
        if self._aside in self.folders():
            disk.remove(self._aside)

    @cached_property
    def can_clone(self) -> bool:
        with (
            contextlib.suppress(OSError),
            tempfile.TemporaryFile(dir=self._folder.parent) as source,
            tempfile.TemporaryFile(dir=self._workspaces) as target,
        ):
            source.write(b"probe")
            source.flush()
            _clone(source.fileno(), target.fileno())
            return True
        return False

    def move_out(self, user: str, blob: Blob, name: str, parent: int | None) -> bool:
        """Moves a file with this content into a folder. Returns False if there is none."""
        with self._folder_for(user, blob) as folder:
            if path := _find_sealed(folder):
                os.rename(path, name, dst_dir_fd=parent)
                _delete(path)
        return path is not None

    def move_in(self, user: str, blob: Blob, found: ScannedFile) -> int:
        """Takes a file that has this content and that no process has open. Returns the bytes added.

        It is refused if its job has left some other mark on it, which the next job would find.
        """
        has_usual_group = found.status.st_gid == os.stat(os.path.dirname(found.source)).st_gid
        is_plain = found.status.st_nlink == 1 and has_usual_group and not sparse.has_holes(found.status)
        if not is_plain or has_extended_attributes(found):
            return 0
        with self._folder_for(user, blob) as folder:
            if not os.path.samestat(os.lstat(found.source), found.status):
                return 0  # A later attempt on this host has taken over the workspace's path.
            path = _new_path(folder)
            os.rename(found.source, path)
            return _seal(path)

    def clone(
        self, user: str, blob: Blob, name: str, parent: int | None, read: ReadChunk, check: Callable[[], None]
    ) -> int:
        """Clones a file with this content into a folder, after writing it if need be.

        Returns the bytes added.
        """
        added_bytes = 0
        with self._folder_for(user, blob, check) as folder:
            if not (path := _find_sealed(folder)):
                path = _new_path(folder)
                added_bytes = _write(path, join(blob, read))
            with (
                open(path, "rb") as source,
                open(name, "xb", opener=partial(os.open, dir_fd=parent)) as target,
            ):
                _clone(source.fileno(), target.fileno())
        return added_bytes

    @contextlib.contextmanager
    def _folder_for(self, user: str, blob: Blob, check: Callable[[], None] = lambda: None) -> Iterator[Path]:
        """Yields the folder for a user's files with this content, which no other thread uses meanwhile."""
        name = digest_of(b"".join((user.encode(), b"%020d" % blob.size, *blob.chunks)))
        self._folder.mkdir(mode=0o700, exist_ok=True)
        if self._folder not in self.folders():
            raise PermissionError(f"{self._folder} belongs to another account")
        with self._claims.take([name], check):
            yield self._folder / name.hex()

    @cached_property
    def _folder(self) -> Path:
        probe = disk.scratch_beside(self._inside)
        try:
            probe.touch()
            probe.rename(self._workspaces / probe.name).unlink()
        except OSError:
            probe.unlink(missing_ok=True)
            return self._aside
        return self._inside


def _new_path(folder: Path) -> Path:
    folder.mkdir(exist_ok=True)
    return folder / os.urandom(8).hex()


def _write(path: Path, pieces: Iterable[bytes]) -> int:
    try:
        with open(path, "wb") as file:
            file.writelines(pieces)
        return _seal(path)
    except BaseException:
        _delete(path)
        raise


def _seal(path: Path) -> int:
    """Returns the disk space that the file and its seal take."""
    path.chmod(0o600)
    os.utime(path)
    status = path.lstat()
    seal_bytes = path.with_suffix(_SEAL).write_text(_seal_of(status))
    return space_for(status.st_size) + space_for(seal_bytes)


def _seal_of(status: os.stat_result) -> str:
    return f"{_boot()} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _find_sealed(folder: Path) -> Path | None:
    """Returns a file that still matches its seal, and deletes any on the way that do not."""
    for seal in folder.glob(f"*{_SEAL}"):
        path = seal.with_suffix("")
        with contextlib.suppress(FileNotFoundError):
            status = path.lstat()
            is_recent = time.time_ns() - status.st_mtime_ns < TRUSTED_NS
            if is_recent and seal.read_bytes() == _seal_of(status).encode():
                return path
        _delete(path)
    return None


def _delete(path: Path) -> None:
    path.unlink(missing_ok=True)
    path.with_suffix(_SEAL).unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # It may hold others.
        path.parent.rmdir()


@cache
def _boot() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def _clone(source: int, target: int) -> None:
    if sys.platform == "linux":
        import fcntl

        fcntl.ioctl(target, _FICLONE, source)
    else:
        raise OSError("only Linux clones files")
