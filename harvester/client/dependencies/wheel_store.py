"""Keeps the wheels that travel with jobs, so that each is made only once."""

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from harvester.client.dependencies import scratch_cache
from harvester.host.packages import Package
from harvester_checkpoint.store import disk
from harvester_checkpoint.store.blobs import digest_of

_DESCRIPTION = "wheel.json"


class StoredWheel(NamedTuple):
    pin: str
    file: Path
    sha256: str


class _Description(msgspec.Struct):
    pin: str
    file_name: str
    sha256: str
    size: int


class WheelStore:
    def __init__(self, scratch: Path) -> None:
        self._folder = scratch / "wheels"

    def find(self, origin: object) -> StoredWheel | None:
        """Returns the wheel that was stored under this origin, unless it is gone or damaged."""
        entry = self._entry_of(origin)
        with suppress(OSError, ValueError):
            described = msgspec.json.decode((entry / _DESCRIPTION).read_bytes(), type=_Description)
            if (file := entry / described.file_name).stat().st_size == described.size:
                os.utime(entry)
                return StoredWheel(described.pin, file, described.sha256)
        return None

    def add(self, package: Package, origin: object = None) -> StoredWheel:
        """Returns the wheel of an installed package. Without an origin, it is known by its files' dates."""
        from harvester.client.dependencies import repacking

        members = repacking.members_of(package)
        origin = origin or [
            (each.source, each.status.st_size, each.status.st_mtime_ns) for each in members.values()
        ]
        if stored := self.find(origin):
            return stored
        entry = self._entry_of(origin)
        file_name = repacking.file_name_of(package)
        with tempfile.TemporaryDirectory(dir=scratch_cache.prepare(self._folder)) as partial:
            repacking.write(package, members, wheel := Path(partial, file_name))
            with open(wheel, "rb") as content:
                sha256 = hashlib.file_digest(content, "sha256").hexdigest()
            described = _Description(package.pin, file_name, sha256, wheel.stat().st_size)
            disk.sync(wheel)
            if stored := self.find(origin):  # Another submission was quicker, and may be sending its own.
                return stored
            entry.mkdir(exist_ok=True)
            wheel.replace(entry / file_name)
        disk.write_atomically(entry / _DESCRIPTION, msgspec.json.encode(described), durable=False)
        return StoredWheel(package.pin, entry / file_name, sha256)

    def _entry_of(self, origin: object) -> Path:
        return self._folder / digest_of(ascii(origin).encode())[:16].hex()
