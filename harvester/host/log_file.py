"""Stores a stream of output in an append-only file, whose beginning can be dropped.

A byte keeps its offset in the stream for good. Once something has been dropped, the rest lies in a second
file, after a header that gives the offset of its first byte.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

from harvester_checkpoint.store import disk

ROTATE_AT_BYTES = 16 << 20
"""When this much of one of a service's streams is stored, the older half is dropped."""
_HEADER_BYTES = 8


class Excerpt(NamedTuple):
    data: bytes
    kept_from: int
    """All before this offset has been dropped, and is left out of `data`."""


class FileChanges:
    """Deletes and replaces files. A subclass can make that fail once the files are no longer ours."""

    def remove(self, path: Path) -> None:
        path.unlink(missing_ok=True)

    def replace(self, path: Path, data: bytes, *, durable: bool) -> None:
        disk.write_atomically(path, data, durable=durable)


UNFENCED = FileChanges()


class LogFile:
    """One thread at a time may write to it, while any others read. A missing file is an empty stream."""

    def __init__(self, path: Path, changes: FileChanges = UNFENCED) -> None:
        self._changes = changes
        self._whole = path
        self._rest = path.with_name(f"{path.name}.rest")

    def kept(self) -> range:
        """Returns the offsets that can be read. Its `stop` is the stream's length."""
        with self._open() as (_, kept):
            return kept

    def read(self, offset: int, length: int) -> Excerpt:
        with self._open() as (file, kept):
            start = max(offset, kept.start)
            stop = min(offset + length, kept.stop)
            if file is None or start >= stop:
                return Excerpt(b"", kept.start)
            file.seek(start - kept.start, os.SEEK_CUR)
            return Excerpt(file.read(stop - start), kept.start)

    def append(self, data: bytes) -> None:
        path = self._path_in_use()
        with open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(data)

    def extend(self, offset: int, data: bytes) -> int:
        """Adds what is new of data that starts at this offset, and returns the stream's length.

        Data that would leave a gap is ignored. Each byte is written at its own place, so a writer that is
        paused and overtaken by another only writes the same bytes again.
        """
        if offset == 0 and data and not self._path_in_use().exists():
            self._changes.replace(self._whole, b"", durable=False)
        with self._open("r+b") as (file, kept):
            if file is None or offset > kept.stop:
                return kept.stop
            file.seek(len(kept), os.SEEK_CUR)
            return kept.stop + file.write(data[kept.stop - offset :])

    def drop_before(self, offset: int, *, durable: bool) -> int:
        """Returns how many bytes that has freed. An offset past the end makes the stream that long."""
        kept = self.kept()
        if offset <= kept.start:
            return 0
        rest = self.read(offset, kept.stop).data
        self._changes.replace(self._rest, offset.to_bytes(_HEADER_BYTES) + rest, durable=durable)
        self._changes.remove(self._whole)
        return len(kept) - len(rest)

    def sync(self) -> None:
        disk.sync(self._path_in_use())

    def _path_in_use(self) -> Path:
        return self._rest if self._rest.exists() and not self._whole.exists() else self._whole

    @contextlib.contextmanager
    def _open(self, mode: Literal["rb", "r+b"] = "rb") -> Iterator[tuple[BinaryIO | None, range]]:
        """Yields the file at its first kept byte.

        The whole file is deleted only once the rest is in place, so a reader always finds one of the two.
        """
        for path, header_bytes in ((self._whole, 0), (self._rest, _HEADER_BYTES)):
            try:
                file = open(path, mode)  # noqa: SIM115
            except FileNotFoundError:
                continue
            with file:
                start = int.from_bytes(file.read(header_bytes))
                yield file, range(start, start + os.fstat(file.fileno()).st_size - file.tell())
            return
        yield None, range(0)
