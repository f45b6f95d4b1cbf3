"""Moves the chunks that the other side lacks."""

from collections.abc import Callable, Iterator, Mapping
from itertools import islice

from harvester.model import AttemptKey
from harvester.protocol.compression import compress, decompress
from harvester.protocol.messages import (
    CHUNKS_PER_MESSAGE,
    DIGESTS_PER_MESSAGE,
    Chunks,
    Done,
    FindMissing,
    GetChunks,
    Missing,
    PutChunks,
)
from harvester.protocol.rpc import RpcClient
from harvester_checkpoint.store import manifest
from harvester_checkpoint.store.blobs import CHUNK_BYTES, Blob, ReadChunk, StoreError, digest_of, read_exactly
from harvester_checkpoint.store.chunks import ChunkStore
from harvester_checkpoint.store.manifest import Manifest

_BATCHES_PER_STEP = 32
_CHUNKS_READ_AT_ONCE = 16

OnProgress = Callable[[int, int], None]
"""Gets the bytes moved so far and the total."""


def lengths(blob: Blob) -> dict[bytes, int]:
    return {digest: length for digest, _, length in blob.spans()}


class Transfer:
    """Uploads and downloads chunks, on behalf of an attempt or else of the caller's own jobs."""

    def __init__(
        self,
        channel: RpcClient,
        on_progress: OnProgress = lambda *_: None,
        *,
        attempt: AttemptKey | None = None,
        job: str | None = None,
        pace: Callable[[int], None] = lambda _: None,
    ) -> None:
        """`pace` is called with the size of what is about to be sent, and may wait."""
        self._pace = pace
        self._channel = channel
        self._on_progress = on_progress
        self._attempt = attempt
        self._job = job

    def upload(
        self, chunks: Mapping[bytes, int], read: ReadChunk, interlude: Callable[[], None] = lambda: None
    ) -> int:
        """Sends the chunks that the coordinator lacks, and returns the number of bytes that travelled.

        `interlude` is called now and then, with no request in flight.
        """
        digests = list(chunks)
        questions = (
            FindMissing(self._attempt, digests[start : start + DIGESTS_PER_MESSAGE])
            for start in range(0, len(digests), DIGESTS_PER_MESSAGE)
        )
        missing = {digest for reply in self._channel.call_all(questions, Missing) for digest in reply.digests}
        due = {digest: size for digest, size in chunks.items() if digest in missing}
        batches = _batches(due)
        total = sum(due.values())
        sent = 0
        travelled: list[int] = []
        if total > CHUNK_BYTES:
            self._channel.call(PutChunks(self._attempt, [], total), Done)

        def put(compressed: list[bytes], sizes: list[int]) -> PutChunks:
            self._pace(size := sum(map(len, compressed)))
            travelled.append(size)
            return PutChunks(self._attempt, compressed, sizes=sizes)

        while step := list(islice(batches, _BATCHES_PER_STEP)):
            requests = (put(*compress([read(digest) for digest in batch])) for batch in step)
            for batch, _ in zip(step, self._channel.call_all(requests, Done), strict=True):
                sent += sum(due[digest] for digest in batch)
                self._on_progress(sent, total)
            interlude()
        return sum(travelled)

    def fetch(
        self, chunks: Mapping[bytes, int], *, are_arrivals: bool = False
    ) -> Iterator[tuple[bytes, bytes]]:
        """Yields each digest with its verified data, in any order."""
        due = set(chunks)
        total = sum(chunks.values())
        received = 0
        requests = (GetChunks(self._attempt, batch, self._job, are_arrivals) for batch in _batches(chunks))
        for reply in self._channel.call_all(requests, Chunks):
            for data in decompress(reply.chunks, reply.sizes):
                if (digest := digest_of(data)) in due:
                    due.remove(digest)
                    received += len(data)
                    yield digest, data
            self._on_progress(received, total)
        if due:
            raise StoreError("the coordinator sent other chunks than were asked for")

    def download(self, chunks: Mapping[bytes, int], store: ChunkStore) -> None:
        for digest, data in self.fetch(
            {digest: size for digest, size in chunks.items() if digest not in store}
        ):
            store.add({digest: data})

    def download_manifest(self, blob: Blob, store: ChunkStore) -> Manifest:
        self.download(lengths(blob), store)
        return manifest.load(blob, store.get)

    def read(self, blob: Blob) -> Iterator[bytes]:
        """Yields a blob's data in order, without storing it."""
        spans = blob.spans()
        while step := [(digest, length) for digest, _, length in islice(spans, _CHUNKS_READ_AT_ONCE)]:
            chunks = dict(self.fetch(dict(step)))
            yield from (read_exactly(chunks.__getitem__, *each) for each in step)

    def read_part(self, blob: Blob, offset: int, length: int) -> Iterator[bytes]:
        """Yields up to `length` bytes of a blob, and downloads only the chunks that hold them."""
        stop = min(offset + length, blob.size)
        if offset >= stop:
            return
        first = offset // CHUNK_BYTES
        chunks = blob.chunks[first : (stop - 1) // CHUNK_BYTES + 1]
        position = first * CHUNK_BYTES
        for data in self.read(Blob(min(blob.size - position, len(chunks) * CHUNK_BYTES), chunks)):
            yield data[max(0, offset - position) : stop - position]
            position += len(data)

    def read_manifest(self, blob: Blob) -> Manifest:
        return manifest.load(blob, dict(self.fetch(lengths(blob))).__getitem__)


def _batches(chunks: Mapping[bytes, int]) -> Iterator[list[bytes]]:
    batch: list[bytes] = []
    size = 0
    for digest, length in chunks.items():
        if size + length > CHUNK_BYTES or len(batch) == CHUNKS_PER_MESSAGE:
            yield batch
            batch = []
            size = 0
        batch.append(digest)
        size += length
    if batch:
        yield batch
