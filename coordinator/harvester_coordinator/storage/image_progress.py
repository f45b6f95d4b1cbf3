"""Follows the upload of a job's memory, so that its destination can fetch each chunk as it arrives."""

from collections.abc import Iterable

from harvester_checkpoint.store.blobs import ImageChunk

_ANNOUNCED_MAX = 1 << 18
"""A destination gets any chunks beyond these with the checkpoint itself."""


class ImageProgress:
    """The chunks that one attempt has announced since its last snapshot, and those of them that are here.

    Arrivals are numbered from the attempt's first, so that a reader can ask for those that it has not seen.
    Nothing depends on any of this being complete, so it is kept only in memory.
    """

    def __init__(self) -> None:
        self.stored: set[bytes] = set()
        """The attempt has announced and sent these chunks, so its destination may read them."""
        self._expected: dict[bytes, list[ImageChunk]] = {}
        self._announced = 0
        self._arrivals: list[ImageChunk] = []
        self._first_number = 0

    def announce(self, chunks: list[ImageChunk]) -> None:
        for chunk in chunks[: _ANNOUNCED_MAX - self._announced]:
            self._announced += 1
            if chunk.digest in self.stored:
                self._arrivals.append(chunk)
            else:
                self._expected.setdefault(chunk.digest, []).append(chunk)

    def note_stored(self, digests: Iterable[bytes]) -> None:
        for digest in digests:
            if chunks := self._expected.pop(digest, None):
                self.stored.add(digest)
                self._arrivals += chunks

    def arrivals(self, seen: int, count: int) -> tuple[list[ImageChunk], int]:
        """Returns up to `count` arrivals after the first `seen`, and how many the reader has then seen."""
        start = seen - self._first_number
        if not 0 <= start <= len(self._arrivals):  # The reader's count is of an earlier image.
            start = 0
        chunks = self._arrivals[start : start + count]
        return chunks, self._first_number + start + len(chunks)

    def clear(self) -> None:
        self._first_number += len(self._arrivals)
        self.stored = set()
        self._expected = {}
        self._announced = 0
        self._arrivals = []
