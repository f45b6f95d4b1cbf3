"""Stores a stream of output in an append-only file, whose beginning can be dropped.

A byte keeps its offset in the stream for good. Once something has been dropped, the rest lies in a second
file, after a header that gives the offset of its first byte.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from harvester_checkpoint.store import disk

ROTATE_AT_BYTES = 16 << 20
"""When this much of one of a service's streams is stored, the older half is dropped."""
_HEADER_BYTES = 8


class Excerpt(NamedTuple):
    data: bytes
    kept_from: int
    """All before this offset has been dropped, and is left out of `data`."""


class LogFile:
    """One thread at a time may write to it, while any others read. A missing file is an empty stream."""

    def __init__(self, path: Path) -> None:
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

    def drop_before(self, offset: int, *, durable: bool) -> int:
        """Returns how many bytes that has freed. An offset past the end makes the stream that long."""
        kept = self.kept()
        if offset <= kept.start:
            return 0
        rest = self.read(offset, kept.stop).data
        disk.write_atomically(self._rest, offset.to_bytes(_HEADER_BYTES) + rest, durable=durable)
        self._whole.unlink(missing_ok=True)
        return len(kept) - len(rest)

    def sync(self) -> None:
        disk.sync(self._path_in_use())

    def _path_in_use(self) -> Path:
        return self._rest if self._rest.exists() and not self._whole.exists() else self._whole

    @contextlib.contextmanager
    def _open(self) -> Iterator[tuple[BinaryIO | None, range]]:
        """Yields the file at its first kept byte.

        The whole file is deleted only once the rest is in place, so a reader always finds one of the two.
        """
        for path, header_bytes in ((self._whole, 0), (self._rest, _HEADER_BYTES)):
            try:
                file = open(path, "rb")  # noqa: SIM115
            except FileNotFoundError:
                continue
            with file:
                start = int.from_bytes(file.read(header_bytes))
                yield file, range(start, start + os.fstat(file.fileno()).st_size - file.tell())
            return
        yield None, range(0)
