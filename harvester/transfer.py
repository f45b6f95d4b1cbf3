"""Moves the chunks that the other side lacks."""

from collections.abc import Callable, Iterator, Mapping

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
"""Gets the bytes moved so far and the total. It is called between requests, so it may use the channel."""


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

    def upload(self, chunks: Mapping[bytes, int], read: ReadChunk) -> None:
        digests = list(chunks)
        questions = (
            FindLacking(self._run, digests[start : start + DIGESTS_PER_MESSAGE])
            for start in range(0, len(digests), DIGESTS_PER_MESSAGE)
        )
        lacking = {digest for reply in self._channel.call_all(questions, Lacking) for digest in reply.digests}
        for batches in self._steps({digest: size for digest, size in chunks.items() if digest in lacking}):
            requests = (PutChunks(self._run, [read(digest) for digest in batch]) for batch in batches)
            for _ in self._channel.call_all(requests, Done):
                pass

    def download(self, chunks: Mapping[bytes, int], store: ChunkStore) -> None:
        for batches in self._steps({digest: size for digest, size in chunks.items() if digest not in store}):
            requests = (GetChunks(self._run, batch, self._job) for batch in batches)
            received = set()
            for reply in self._channel.call_all(requests, Chunks):
                received.update(store.put_all(reply.chunks))
            if not all(received.issuperset(batch) for batch in batches):
                raise StoreError("the coordinator sent other chunks than were asked for")

    def download_manifest(self, blob: Blob, store: ChunkStore) -> Manifest:
        self.download(lengths(blob), store)
        return manifest.load(blob, store.get)

    def _steps(self, chunks: Mapping[bytes, int]) -> Iterator[list[list[bytes]]]:
        """Groups of batches, each batch small enough for one message."""
        total, moved = sum(chunks.values()), 0
        batches = list(_batches(chunks))
        for start in range(0, len(batches), _BATCHES_PER_STEP):
            self._on_progress(moved, total)
            step = batches[start : start + _BATCHES_PER_STEP]
            yield step
            moved += sum(chunks[digest] for batch in step for digest in batch)
        self._on_progress(total, total)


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
