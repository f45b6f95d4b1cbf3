"""File operations that survive a crash or an awkward permission."""

import os
import shutil
import sys
from pathlib import Path

_REMOVE = 'chmod -R -- u+rwx "$0"; rm -rf -- "$0"'


def scratch_beside(path: Path) -> Path:
    return path.with_name(f".harvester-{os.urandom(8).hex()}.part")


def sync(path: Path) -> None:
    on_windows = sys.platform == "win32"
    if on_windows and path.is_dir():
        return  # Windows cannot open a folder so, and its journal keeps the names.
    descriptor = os.open(path, os.O_RDWR if on_windows else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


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
