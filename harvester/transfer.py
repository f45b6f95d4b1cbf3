"""Moves the chunks that the other side lacks."""

from collections.abc import Callable, Iterator, Mapping
from itertools import islice

from harvester.channel import Channel
from harvester.messages import (
    CHUNKS_PER_MESSAGE,
    DIGESTS_PER_MESSAGE,
    Chunks,
    Done,
    FindLacking,
    GetChunks,
    Lacking,
    PutChunks,
)
from harvester.model import RunKey
from harvester_checkpoint import manifest
from harvester_checkpoint.blobs import CHUNK_BYTES, Blob, ReadChunk, StoreError
from harvester_checkpoint.manifest import Manifest
from harvester_checkpoint.store import ChunkStore

_BATCHES_PER_STEP = 32

OnProgress = Callable[[int, int], None]
"""Gets the bytes moved so far and the total."""


def lengths(blob: Blob) -> dict[bytes, int]:
    return {digest: length for digest, _, length in blob.spans()}


class Transfer:
    """On behalf of an attempt, or else of the caller's own jobs."""

    def __init__(
        self, channel: Channel, on_progress: OnProgress, *, run: RunKey | None = None, job: str | None = None
    ) -> None:
        self._channel = channel
        self._on_progress = on_progress
        self._run = run
        self._job = job

    def upload(
        self, chunks: Mapping[bytes, int], read: ReadChunk, interlude: Callable[[], None] = lambda: None
    ) -> None:
        """`interlude` is called every so often while nothing is in flight, so it may use the channel."""
        digests = list(chunks)
        questions = (
            FindLacking(self._run, digests[start : start + DIGESTS_PER_MESSAGE])
            for start in range(0, len(digests), DIGESTS_PER_MESSAGE)
        )
        lacking = {digest for reply in self._channel.call_all(questions, Lacking) for digest in reply.digests}
        due = {digest: size for digest, size in chunks.items() if digest in lacking}
        batches, total, sent = _batches(due), sum(due.values()), 0
        if total > CHUNK_BYTES:
            self._channel.call(PutChunks(self._run, [], total), Done)
        while step := list(islice(batches, _BATCHES_PER_STEP)):
            requests = (PutChunks(self._run, [read(digest) for digest in batch]) for batch in step)
            for batch, _ in zip(step, self._channel.call_all(requests, Done), strict=True):
                sent += sum(due[digest] for digest in batch)
                self._on_progress(sent, total)
            interlude()

    def download(self, chunks: Mapping[bytes, int], store: ChunkStore) -> None:
        due = {digest: size for digest, size in chunks.items() if digest not in store}
        total, received = sum(due.values()), 0
        requests = (GetChunks(self._run, batch, self._job) for batch in _batches(due))
        for reply in self._channel.call_all(requests, Chunks):
            store.put_all(reply.chunks)
            received += sum(map(len, reply.chunks))
            self._on_progress(received, total)
        if not all(digest in store for digest in due):
            raise StoreError("the coordinator sent other chunks than were asked for")

    def download_manifest(self, blob: Blob, store: ChunkStore) -> Manifest:
        self.download(lengths(blob), store)
        return manifest.load(blob, store.get)


def _batches(chunks: Mapping[bytes, int]) -> Iterator[list[bytes]]:
    batch: list[bytes] = []
    size = 0
    for digest, length in chunks.items():
        if size + length > CHUNK_BYTES or len(batch) == CHUNKS_PER_MESSAGE:
            yield batch
            batch, size = [], 0
        batch.append(digest)
        size += length
    if batch:
        yield batch
