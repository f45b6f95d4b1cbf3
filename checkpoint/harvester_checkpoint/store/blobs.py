"""Names byte strings of any length by the hashes of their fixed-size chunks."""

from collections.abc import Callable, Iterator
from typing import Annotated, Protocol

from blake3 import blake3
from msgspec import Meta, Struct

CHUNK_BYTES = 1 << 20
PARTS_MAX = 1 << 18
"""An image of a job's memory has no more parts than this."""
_OFFSET_MAX = 1 << 48

Digest = Annotated[bytes, Meta(min_length=32, max_length=32)]
ReadChunk = Callable[[bytes], bytes]
Data = bytes | memoryview
KeepChunk = Callable[[bytes], bytes]
"""Takes a chunk's data and returns its digest."""


class StoreError(Exception):
    """Stored data is missing, damaged or malformed."""


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


class Blob(Struct, frozen=True, array_like=True):
    """A byte string, as its size and the digests of its chunks."""

    size: Annotated[int, Meta(ge=0)]
    chunks: tuple[Digest, ...]

    def __post_init__(self) -> None:
        if len(self.chunks) != -(-self.size // CHUNK_BYTES):
            raise ValueError(f"{len(self.chunks)} chunks cannot hold {self.size} bytes")

    def spans(self) -> Iterator[tuple[bytes, int, int]]:
        """Yields each chunk's digest, offset and length."""
        for index, digest in enumerate(self.chunks):
            offset = index * CHUNK_BYTES
            yield digest, offset, min(CHUNK_BYTES, self.size - offset)


class ImageChunk(Struct, frozen=True, array_like=True):
    """One chunk of an image, and its place in the file of one part."""

    part: Annotated[int, Meta(ge=0, lt=PARTS_MAX)]
    offset: Annotated[int, Meta(ge=0, le=_OFFSET_MAX)]
    size: Annotated[int, Meta(gt=0, le=CHUNK_BYTES)]
    digest: Digest


def digest_of(data: Data) -> bytes:
    return blake3(data).digest()


def split(stream: Readable, keep: KeepChunk = digest_of) -> Blob:
    """Reads a buffered stream to its end, handing each chunk to `keep`."""
    size = 0
    chunks = []
    while data := stream.read(CHUNK_BYTES):
        size += len(data)
        chunks.append(keep(data))
        if len(data) < CHUNK_BYTES:
            break  # A file that is still growing must not leave a short chunk in the middle.
    return Blob(size, tuple(chunks))


def split_bytes(data: bytes, keep: KeepChunk = digest_of) -> Blob:
    offsets = range(0, len(data), CHUNK_BYTES)
    return Blob(len(data), tuple(keep(data[offset : offset + CHUNK_BYTES]) for offset in offsets))


def read_exactly(read: ReadChunk, digest: bytes, length: int) -> bytes:
    data = read(digest)
    if len(data) != length:
        raise StoreError(f"chunk {digest.hex()[:12]} has {len(data)} bytes, not {length}")
    return data


def join(blob: Blob, read: ReadChunk) -> Iterator[bytes]:
    return (read_exactly(read, digest, length) for digest, _, length in blob.spans())
