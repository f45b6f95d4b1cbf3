"""Cuts the stream of a job's memory into chunks, and builds a folder from those chunks again."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec.structs import replace

from harvester_checkpoint import control
from harvester_checkpoint.store.blobs import CHUNK_BYTES, Blob, StoreError
from harvester_checkpoint.store.manifest import PARTS_MAX, Origin, Part

_INDEX_BYTES_MAX = 8 << 20
_MALFORMED = "its memory is malformed, or in too many parts"
_TOO_LARGE = "its memory is over this machine's limit on a guest's disk"
_Index = Annotated[list[tuple[int, Origin]], msgspec.Meta(max_length=PARTS_MAX)]

Supply = Callable[[dict[bytes, int]], Iterable[tuple[bytes, bytes]]]
"""Takes chunks' lengths by digest, and gives each digest with its verified data."""


class ImageChunker:
    """Reads one image as the job writes it, and holds one chunk at a time."""

    def __init__(
        self, keep: Callable[[memoryview], bytes], bytes_max: int, earlier: Sequence[Part] = ()
    ) -> None:
        """`keep` stores a chunk and returns its digest. It must not hold on to the view.

        The image may include the `earlier` parts, whose chunks must be stored.
        """
        self.is_whole = False
        self._keep = keep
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
        is_new = number < PARTS_MAX and number not in self._parts and skew < control.PAGE_BYTES
        continues = number == control.MORE and self._is_open
        is_the_index = number == control.INDEX and size <= _INDEX_BYTES_MAX
        if self.is_whole or not (
            (number == control.END and not size)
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
        self._number = None
        self._size = 0
        self._digests = []

    def _keep_chunk(self) -> None:
        if self._index is None:
            self._digests.append(self._keep(self._chunk[: self._filled]))
        else:
            self._index += self._chunk[: self._filled]
        self._filled = 0


class ImageAssembler:
    """Makes a folder hold an image. For a later image of the same job, it writes only what differs."""

    def __init__(self) -> None:
        self._held: list[dict[tuple[int, int], bytes]] = []
        """This holds, for each file, the digests of its chunks by offset and length."""

    def mend(self, folder: Path, parts: Sequence[Part], supply: Supply) -> None:
        """Makes the folder hold these parts. No process may have the files mapped.

        It may be called again after `supply` has raised.
        """
        wanted = [
            {(part.skew + offset, length): digest for digest, offset, length in part.blob.spans()}
            for part in parts
        ]
        self._rearrange(folder, wanted)
        holes: dict[bytes, list[tuple[int, tuple[int, int]]]] = {}
        for number, part in enumerate(parts):
            with open(folder / str(number), "ab") as file:
                file.truncate(part.skew + part.blob.size)
            for span, digest in wanted[number].items():
                if span not in self._held[number]:
                    holes.setdefault(digest, []).append((number, span))
        for digest, data in supply({digest: places[0][1][1] for digest, places in holes.items()}):
            for number, span in holes.pop(digest):
                if len(data) != span[1]:
                    raise StoreError(f"chunk {digest.hex()[:12]} has {len(data)} bytes, not {span[1]}")
                with open(folder / str(number), "r+b") as file:
                    file.seek(span[0])
                    file.write(data)
                self._held[number][span] = digest

    def _rearrange(self, folder: Path, wanted: list[dict[tuple[int, int], bytes]]) -> None:
        """Gives each part the file that is most like it, since parts do not keep their numbers."""
        before = dict(enumerate(self._held))
        self._held = []
        holders = {each: number for number, held in before.items() for each in held.items()}
        for number in before:
            os.replace(folder / str(number), folder / f"{number}.old")
        for number, spans in enumerate(wanted):
            likeness = Counter(old for each in spans.items() if (old := holders.get(each, -1)) in before)
            self._held.append({})
            for old, _ in likeness.most_common(1):
                os.replace(folder / f"{old}.old", folder / str(number))
                self._held[number] = dict(before.pop(old).items() & spans.items())
        for number in before:
            os.unlink(folder / f"{number}.old")


def clear(folder: Path) -> None:
    """Deletes an image's files. A job that has one mapped keeps its content."""
    for name in os.listdir(folder):
        os.unlink(folder / name)
