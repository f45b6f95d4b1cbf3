"""Stores the libraries and other files of the machine that a job has mapped or open, each only once."""

import os
import sys
from typing import NamedTuple

assert sys.platform == "linux"

from harvester_checkpoint.process.files import contents
from harvester_checkpoint.process.files.folders import is_within
from harvester_checkpoint.process.image.parts import ImageWriter, StoredPart
from harvester_checkpoint.process.image.records import SystemFile

_CARRIED_FROM_ENVIRONMENT_BYTES_MAX = 4 << 20
"""A package that was compiled on the spot differs between machines. Large libraries come ready-made."""


class _Stored(NamedTuple):
    stamp: tuple[int, ...]
    digest: bytes
    part: StoredPart | None


class SystemFileStore:
    def __init__(self, environment: str) -> None:
        self._environment = [environment] if environment else []
        self._stored: dict[str, _Stored] = {}

    def store(self, path: str, writer: ImageWriter) -> _Stored:
        """Hashes and sends a file, unless that has been done. The job need not be halted for it."""
        status = os.stat(path)
        stamp = status.st_size, status.st_ino, status.st_ctime_ns
        if path not in self._stored or self._stored[path].stamp != stamp:
            is_carried = status.st_size <= _CARRIED_FROM_ENVIRONMENT_BYTES_MAX or not is_within(
                path, self._environment
            )
            part = (
                writer.write_machines_file(status.st_size, contents.whole_file(path)) if is_carried else None
            )
            self._stored[path] = _Stored(stamp, contents.digest_of(contents.whole_file(path)), part)
        return self._stored[path]

    def record(self, path: str, writer: ImageWriter) -> SystemFile:
        (size, *_), digest, part = self.store(path, writer)
        return SystemFile(path, size, digest, writer.include(part, origin=path) if part else None)

    def keep_only_included(self, writer: ImageWriter) -> None:
        """Forgets the files whose parts the agent will drop."""
        self._stored = {
            path: each for path, each in self._stored.items() if not each.part or writer.includes(each.part)
        }

    def forget_parts(self) -> None:
        self._stored = {path: each for path, each in self._stored.items() if not each.part}
