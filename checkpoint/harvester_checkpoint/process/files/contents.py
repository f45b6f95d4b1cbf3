"""Reads and writes the contents of files and of shared memory, without their holes."""

import errno
import hashlib
import os
import sys
from collections.abc import Iterable, Iterator

assert sys.platform == "linux"

from harvester_checkpoint.process.errors import Unloadable
from harvester_checkpoint.process.image.parts import read_pieces
from harvester_checkpoint.process.image.records import Extents

_FIRST_BYTES = 64 << 10


def extents_of(descriptor: int) -> Extents:
    """Lists the data of a file. This moves the descriptor's position."""
    found: list[tuple[int, int]] = []
    end = 0
    while True:
        try:
            start = os.lseek(descriptor, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return tuple(found)
            raise
        end = os.lseek(descriptor, start, os.SEEK_HOLE)
        found.append((start, end - start))


def copy_extents(part: int, extents: Extents, descriptor: int, base: int = 0) -> None:
    """Writes a part, which is then closed, to its places after `base`."""
    with open(part, "rb", buffering=0):
        if os.fstat(part).st_size != sum(size for _, size in extents):
            raise Unloadable("its image is malformed: a part has the wrong size")
        taken = 0
        for offset, size in extents:
            for piece in read_pieces(part, [(taken, size)]):
                if os.pwrite(descriptor, piece, base + offset) != len(piece):
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                offset += len(piece)
            taken += size


def digest_of(pieces: Iterable[bytes]) -> bytes:
    digest = hashlib.sha1(usedforsecurity=False)
    for piece in pieces:
        digest.update(piece)
    return digest.digest()


def whole_file(path: str) -> Iterator[bytes]:
    with open(path, "rb", buffering=0) as file:
        yield from read_pieces(file.fileno(), [(0, os.fstat(file.fileno()).st_size)])


def first_bytes_digest(path: str, size: int) -> bytes:
    with open(path, "rb") as file:
        return digest_of([file.read(min(size, _FIRST_BYTES))])
