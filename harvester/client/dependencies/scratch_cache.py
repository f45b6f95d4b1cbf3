"""Keeps what one submission has made for the next ones, and deletes what has long been unused."""

import os
import time
from contextlib import suppress
from pathlib import Path

from harvester_checkpoint.store import disk

_UNUSED_S_MAX = 14 * 24 * 3600


def prepare(folder: Path) -> Path:
    """Makes a cache's folder ready for a new entry. An entry counts as used when its date was last set."""
    folder.mkdir(parents=True, exist_ok=True)
    for entry in folder.iterdir():
        with suppress(OSError):  # Another submission may be deleting it too.
            if entry.stat().st_mtime < time.time() - _UNUSED_S_MAX:
                disk.remove(entry.rename(folder / f"{os.urandom(8).hex()}.gone"))
    return folder
