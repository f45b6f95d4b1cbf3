"""Provides file operations that survive a crash or an awkward permission."""

import contextlib
import errno
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

_REMOVE = 'chmod -R -- u+rwx "$0"; rm -rf -- "$0"'
_PROBE_BYTES = 256 << 10


def scratch_name() -> str:
    return f".harvester-{os.urandom(8).hex()}.part"


def scratch_beside(path: Path) -> Path:
    return path.with_name(scratch_name())


def sync(path: Path) -> None:
    sync_all([path])


def sync_all(paths: Sequence[Path]) -> None:
    """Makes files or folders of one file system survive a power cut."""
    on_windows = sys.platform == "win32"
    for number, path in enumerate(paths, 1):
        if on_windows and path.is_dir():
            continue  # Windows cannot open a folder so, and its journal keeps the names.
        descriptor = os.open(path, os.O_RDWR if on_windows else os.O_RDONLY)
        try:
            os.fsync(descriptor)
            if number == len(paths):
                _flush_drive_cache(descriptor)  # This is slow, and once covers all that was synced before.
        finally:
            os.close(descriptor)


def _flush_drive_cache(descriptor: int) -> None:
    """Does what `fsync` leaves undone on macOS, the only system that has `F_FULLFSYNC`."""
    if sys.platform != "win32":
        import fcntl

        try:
            if command := getattr(fcntl, "F_FULLFSYNC", None):
                fcntl.fcntl(descriptor, command)
        except OSError as error:
            # A network share has no such command, and `fsync` is all that it can do.
            if error.errno not in (errno.ENOTSUP, errno.ENOTTY, errno.EINVAL):
                raise


def is_full(folder: Path) -> bool:
    """Tests for a full disk by writing, because the free space shows neither a quota nor a lack of inodes."""
    scratch = scratch_beside(folder / "probe")
    try:
        scratch.write_bytes(os.urandom(_PROBE_BYTES))
    except OSError as error:
        return error.errno in (errno.ENOSPC, errno.EDQUOT)
    finally:
        with contextlib.suppress(OSError):
            scratch.unlink()
    return False


def write_atomically(path: Path, data: bytes, *, durable: bool = True) -> None:
    """Replaces a file with one that only this account can read."""
    scratch = scratch_beside(path)
    try:
        scratch.touch(mode=0o600)
        scratch.write_bytes(data)
        if durable:
            sync(scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
    if durable:
        sync(path.parent)


def remove(path: Path) -> None:
    """Removes a file, a link or a whole folder, even one that is read-only or absurdly deep."""
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    try:
        shutil.rmtree(path)
    except (OSError, RecursionError):
        import subprocess

        if sys.platform == "win32":
            for inner in path.rglob("*"):
                inner.chmod(0o700)
            shutil.rmtree(path)
        elif subprocess.run(["sh", "-c", _REMOVE, path], capture_output=True).returncode:
            raise
