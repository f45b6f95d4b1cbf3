"""Cuts the stream of a job's memory into chunks, and builds a folder from those chunks again."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec.structs import replace

from harvester_checkpoint import control
from harvester_checkpoint.store.blobs import CHUNK_BYTES, PARTS_MAX, Blob, ImageChunk, StoreError
from harvester_checkpoint.store.manifest import Origin, Part

_INDEX_BYTES_MAX = 8 << 20
_MALFORMED = "its memory is malformed, or in too many parts"
_TOO_LARGE = "its memory is over this machine's limit on a guest's disk"
_Index = Annotated[list[tuple[int, Origin]], msgspec.Meta(max_length=PARTS_MAX)]
_Contents = dict[int, tuple[int, bytes]]
"""This gives the size and the digest of each chunk in a file, by its offset."""

Supply = Callable[[dict[bytes, int]], Iterable[tuple[bytes, bytes]]]
"""Takes chunks' lengths by digest, and gives each digest with its verified data."""


class ImageChunker:
    """Reads one image as the job writes it, and holds one chunk at a time."""

    def __init__(
        self,
        keep: Callable[[memoryview], bytes],
        bytes_max: int,
        earlier: Sequence[Part] = (),
        on_chunk: Callable[[ImageChunk], None] = lambda _: None,
    ) -> None:
        """`keep` stores a chunk and returns its digest. It must not hold on to the view.

        The image may include the `earlier` parts, whose chunks must be stored. `on_chunk` hears of each
        chunk once it is stored, except for those of the machine's own files.
        """
        self.is_whole = False
        self._keep = keep
        self._on_chunk = on_chunk
        self._is_machines_file = False
        self._bytes_max = bytes_max
        self._room_bytes = bytes_max
        self._parts = dict(enumerate(earlier))
        self._index: bytearray | None = None
        self._header = bytearray()
        self._chunk = memoryview(bytearray(CHUNK_BYTES))
        self._filled = 0
        self._number: int | None = None
        self._skew = 0
        self._size = 0
        self._due = 0
        self._digests: list[bytes] = []

    def take(self, read_into: Callable[[memoryview], int | None]) -> int | None:
        """Calls `read_into` once, and returns its result."""
        wanted = min(self._due, CHUNK_BYTES - self._filled)
        if not wanted:
            header = memoryview(bytearray(control.RECORD_BYTES - len(self._header)))
            self._header += header[: (count := read_into(header)) or 0]
            if len(self._header) == control.RECORD_BYTES:
                self._begin_record(*control.read_record(bytes(self._header)))
            return count
        if count := read_into(self._chunk[self._filled : self._filled + wanted]):
            self._filled += count
            self._due -= count
            if self._filled == CHUNK_BYTES:
                self._keep_chunk()
        return count

    def parts(self) -> tuple[Part, ...]:
        index = self._read_index() if self.is_whole else []
        if not index or not self._parts.keys() >= {number for number, _ in index}:
            raise StoreError("its memory was cut short")
        parts = tuple(replace(self._parts[number], origin=origin) for number, origin in index)
        if sum(part.blob.size for part in parts) > self._bytes_max:
            raise StoreError(_TOO_LARGE)
        return parts

    def _read_index(self) -> list[tuple[int, bytes]]:
        if self._index is None:
            return [(number, b"") for number in range(len(self._parts))]
        try:
            return msgspec.json.decode(self._index, type=_Index)
        except (ValueError, RecursionError) as error:
            raise StoreError(_MALFORMED) from error

    def _begin_record(self, number: int, skew: int, size: int) -> None:
        self._header.clear()
        if number != control.MORE:
            self._end_part()
        self._is_machines_file |= number == control.MACHINES_FILE
        is_new = number < PARTS_MAX and number not in self._parts and skew < control.PAGE_BYTES
        continues = number == control.MORE and self._is_open
        is_the_index = number == control.INDEX and size <= _INDEX_BYTES_MAX
        if self.is_whole or not (
            (number in (control.END, control.MACHINES_FILE) and not size)
            or (self._index is None and (is_new or continues or is_the_index))
        ):
            raise StoreError(_MALFORMED)
        if size > self._room_bytes:
            raise StoreError(_TOO_LARGE)
        if is_new:
            self._number = number
            self._skew = skew
        if is_the_index:
            self._index = bytearray()
        self.is_whole = number == control.END
        self._due = size
        self._size += size
        self._room_bytes -= size

    @property
    def _is_open(self) -> bool:
        return self._number is not None

    def _end_part(self) -> None:
        if self._filled:
            self._keep_chunk()
        if self._number is not None:
            self._parts[self._number] = Part(Blob(self._size, tuple(self._digests)), self._skew)
            self._is_machines_file = False
        self._number = None
        self._size = 0
        self._digests = []

    def _keep_chunk(self) -> None:
        if self._number is not None:
            offset = self._skew + len(self._digests) * CHUNK_BYTES
            self._digests.append(digest := self._keep(self._chunk[: self._filled]))
            if not self._is_machines_file:
                self._on_chunk(ImageChunk(self._number, offset, self._filled, digest))
        elif self._index is not None:
            self._index += self._chunk[: self._filled]
        self._filled = 0


class ImageAssembler:
    """Makes a folder hold an image. For a later image of the same job, it writes only what differs.

    No process may have the files mapped. Either method may be called again after its `supply` has raised.
    """

    def __init__(self) -> None:
        self._held: dict[int, _Contents] = {}
        """This says what each file is known to hold, by its number."""

    def mend(self, folder: Path, parts: Sequence[Part], supply: Supply) -> None:
        """Makes the folder hold exactly these parts."""
        wanted = [
            {part.skew + offset: (size, digest) for digest, offset, size in part.blob.spans()}
            for part in parts
        ]
        self._rearrange(folder, wanted)
        for number, part in enumerate(parts):
            with open(folder / str(number), "ab") as file:
                file.truncate(part.skew + part.blob.size)
        chunks = (
            ImageChunk(number, offset, size, digest)
            for number, contents in enumerate(wanted)
            for offset, (size, digest) in contents.items()
        )
        self.add(folder, chunks, supply)

    def add(self, folder: Path, chunks: Iterable[ImageChunk], supply: Supply) -> None:
        """Writes chunks of an image that need not be complete, so that `mend` later has less to do."""
        places: dict[bytes, list[ImageChunk]] = {}
        for chunk in chunks:
            if self._held.get(chunk.part, {}).get(chunk.offset) != (chunk.size, chunk.digest):
                places.setdefault(chunk.digest, []).append(chunk)
        for digest, data in supply({digest: alike[0].size for digest, alike in places.items()}):
            for chunk in places.pop(digest):
                if len(data) != chunk.size:
                    raise StoreError(f"chunk {digest.hex()[:12]} has {len(data)} bytes, not {chunk.size}")
                self._write(folder / str(chunk.part), chunk, data)

    def _write(self, path: Path, chunk: ImageChunk, data: bytes) -> None:
        held = self._held.get(chunk.part)
        # A chunk that is out of step with those in the file would overwrite some of two of them.
        if held is None or (next(iter(held), chunk.offset) - chunk.offset) % CHUNK_BYTES:
            path.unlink(missing_ok=True)
            path.touch()
            held = self._held[chunk.part] = {}
        held.pop(chunk.offset, None)
        with open(path, "r+b") as file:
            file.seek(chunk.offset)
            file.write(data)
        held[chunk.offset] = chunk.size, chunk.digest

    def _rearrange(self, folder: Path, wanted: list[_Contents]) -> None:
        """Gives each part the file that is most like it, since parts do not keep their numbers."""
        before = self._held
        self._held = {}
        holders = {each: number for number, held in before.items() for each in held.items()}
        for number in before:
            os.replace(folder / str(number), folder / f"{number}.old")
        for number, contents in enumerate(wanted):
            likeness = Counter(old for each in contents.items() if (old := holders.get(each, -1)) in before)
            self._held[number] = {}
            for old, _ in likeness.most_common(1):
                os.replace(folder / f"{old}.old", folder / str(number))
                self._held[number] = dict(before.pop(old).items() & contents.items())
        for number in before:
            os.unlink(folder / f"{number}.old")


def clear(folder: Path) -> None:
    """Deletes an image's files. A job that has one mapped keeps its content."""
    for name in os.listdir(folder):
        os.unlink(folder / name)
