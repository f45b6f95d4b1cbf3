"""The messages that move chunks and output.

An agent names its attempt, and a user reaches their own chunks.
"""

from typing import Annotated

from msgspec import Meta

from harvester.model import (
    Amount,
    AttemptKey,
    ShortText,
    Snapshot,
    Stream,
)
from harvester.protocol.messages.base import Reply, Request
from harvester_checkpoint.store.blobs import CHUNK_BYTES, Digest, ImageChunk

DIGESTS_PER_MESSAGE = 8192
CHUNKS_PER_MESSAGE = 256
Chunk = Annotated[bytes, Meta(max_length=CHUNK_BYTES)]
Sizes = list[Annotated[int, Meta(ge=0, le=CHUNK_BYTES)]]
"""These are the plain sizes of compressed chunks. See `harvester.protocol.compression`."""


class FindMissing(Request, frozen=True):
    """Asks which of these chunks the home lacks. The reply is `Missing`."""

    attempt: AttemptKey | None
    digests: Annotated[list[Digest], Meta(max_length=DIGESTS_PER_MESSAGE)]


class Missing(Reply, frozen=True):
    digests: list[Digest]


class PutChunks(Request, frozen=True):
    """Uploads chunks. The reply is `Done`."""

    attempt: AttemptKey | None
    chunks: Annotated[list[Chunk], Meta(max_length=CHUNKS_PER_MESSAGE)]
    upload_bytes: Amount = 0
    """The first message gives the whole upload's size, so that one past the quota is refused at once."""
    sizes: Sizes = []


class GetChunks(Request, frozen=True):
    """Asks for chunks of at most CHUNK_BYTES in all. The reply is `Chunks`."""

    attempt: AttemptKey | None
    digests: Annotated[list[Digest], Meta(max_length=CHUNKS_PER_MESSAGE)]
    job: ShortText | None = None
    """With this, the admin reaches the chunks of another user's job."""
    are_arrivals: bool = False
    """A prepared attempt asks for chunks that `Arrivals` has listed, and that no checkpoint names yet."""


class Chunks(Reply, frozen=True):
    chunks: list[Chunk]
    sizes: Sizes = []


class AnnounceImage(Request, frozen=True):
    """Says where chunks that are about to be sent belong in a job's memory. The reply is `Announced`."""

    attempt: AttemptKey
    chunks: Annotated[list[ImageChunk], Meta(max_length=DIGESTS_PER_MESSAGE)]


class Announced(Reply, frozen=True):
    is_awaited: bool
    """A destination waits for these chunks, so they are to be sent even before the save is complete."""


class ListArrivals(Request, frozen=True):
    """Asks, for a prepared attempt, which announced chunks the home now has. The reply is `Arrivals`."""

    attempt: AttemptKey
    seen: Amount


class Arrivals(Reply, frozen=True):
    chunks: list[ImageChunk]
    seen: int
    """The next request passes this on."""


class CommitSnapshot(Request, frozen=True):
    """Asks the home to check that it has all of a snapshot, durably. The reply is `Done`."""

    attempt: AttemptKey
    snapshot: Snapshot


class Append(Request, frozen=True):
    """Adds to what an attempt has printed. The reply is `Appended`."""

    attempt: AttemptKey
    stream: Stream
    offset: Amount
    data: Chunk
    kept_from: Amount = 0
    """The agent has dropped a service's output before this offset, and the home is to do the same."""


class Appended(Reply, frozen=True):
    length: int


class ReadOutput(Request, frozen=True):
    """Asks for a piece of what an attempt has printed. The reply is `Output`."""

    job: ShortText
    task: Amount
    attempt: Amount
    stream: Stream
    offset: Amount
    length: Annotated[int, Meta(ge=0, le=CHUNK_BYTES)]


class Output(Reply, frozen=True):
    data: bytes
    kept_from: int = 0
    """A service's output before this offset has been dropped, and is left out of `data`."""
