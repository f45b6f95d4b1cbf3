"""Writes an image's parts to the agent, and reads them from the folder that the next agent makes."""

import binascii
import json
import os
import sys
from collections.abc import Iterable, Iterator

assert sys.platform == "linux"

from harvester_checkpoint import control

PIECE_BYTES = 1 << 20


class StoredPart:
    """A part that the agent holds. A later image can include it without sending it again."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.serial = int.from_bytes(os.urandom(8))


class ImageWriter:
    """Sends parts as they are made, and at the end an index of those that the image consists of.

    The parts of the agent's last image have the first numbers.
    """

    def __init__(self, pipe: str, earlier_parts: int) -> None:
        self._path = pipe
        self._pipe: int | None = None
        self._next_number = earlier_parts
        self._positions: dict[StoredPart, int] = {}
        self._origins: dict[int, str] = {}
        self._held = bytearray()
        self._room_bytes = 0

    def hold_back(self, room_bytes: int) -> None:
        """Keeps up to this much in memory until `finish`, so that a halted job need not wait for it."""
        self._room_bytes = room_bytes

    def write(self, size: int, pieces: Iterable[bytes | memoryview]) -> StoredPart:
        part = StoredPart(self._next_number)
        self._next_number += 1
        self._put(control.record(part.number, 0, size))
        for piece in pieces:
            size -= len(piece)
            self._put(piece)
        if size:
            raise OSError("a file changed its size while it was being saved")
        return part

    def write_machines_file(self, size: int, pieces: Iterable[bytes]) -> StoredPart:
        """Writes a part that the next machine may well have, and so should not fetch in advance."""
        self._put(control.record(control.MACHINES_FILE, 0, 0))
        return self.write(size, pieces)

    def include(self, part: StoredPart, origin: str = "") -> int:
        """Makes a part one of this image's, and returns its position. Position 0 is kept for the records."""
        position = self._positions.setdefault(part, len(self._positions) + 1)
        if origin:
            self._origins[position] = origin
        return position

    def includes(self, part: StoredPart) -> bool:
        return part in self._positions

    def finish(self, records: bytes) -> int:
        """Completes the image, and returns its number of parts."""
        parts = [self.write(len(records), [records]), *self._positions]
        index = [
            (part.number, _base64(self._origins.get(position, ""))) for position, part in enumerate(parts)
        ]
        listing = json.dumps(index).encode()
        self._put(control.record(control.INDEX, 0, len(listing)) + listing)
        self._put(control.record(control.END, 0, 0))
        self._send(self._held)
        self.close()
        for position, part in enumerate(parts):
            part.number = position
        return len(parts)

    def close(self) -> None:
        if self._pipe is not None:
            os.close(self._pipe)
            self._pipe = None

    def _put(self, data: bytes | memoryview) -> None:
        """Gathers small pieces, since each write wakes the agent."""
        if len(self._held) + len(data) >= max(self._room_bytes, PIECE_BYTES):
            self._send(self._held)
            self._held = bytearray()
        if len(data) >= max(self._room_bytes, PIECE_BYTES):
            self._send(data)
        else:
            self._held += data

    def _send(self, data: bytes | bytearray | memoryview) -> None:
        if self._pipe is None:
            self._pipe = os.open(self._path, os.O_WRONLY)
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(self._pipe, rest) :]


class ImageReader:
    def __init__(self, folder: str) -> None:
        self._folder = os.open(folder, os.O_RDONLY)

    def open(self, part: int) -> int:
        return os.open(str(part), os.O_RDONLY, dir_fd=self._folder)

    def records(self) -> bytes:
        with open(self.open(0), "rb") as file:
            return file.read()

    def close(self) -> None:
        os.close(self._folder)


def read_pieces(descriptor: int, extents: Iterable[tuple[int, int]]) -> Iterator[bytes]:
    for offset, size in extents:
        for start in range(offset, offset + size, PIECE_BYTES):
            yield os.pread(descriptor, min(PIECE_BYTES, offset + size - start), start)


def _base64(path: str) -> str:
    return binascii.b2a_base64(os.fsencode(path), newline=False).decode()
