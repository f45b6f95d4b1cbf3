"""The messages of a stream, which a home relays between a job's user and the agent that runs the job.

Each end calls the home on a connection of its own, which carries only that stream.
"""

from typing import Annotated

from msgspec import Meta, Struct

from harvester.model import Amount, AttemptKey, Hex, ShortText
from harvester.model.streams import StreamTarget
from harvester.protocol.messages.base import Failure, Reply, Request

SEGMENT_BYTES_MAX = 128 << 10


class OpenStream(Request, frozen=True):
    """Makes this connection the user's end of a new stream. The reply is `StreamPending`."""

    job: ShortText
    target: StreamTarget
    task: Amount = 0
    label: Amount | None = None
    """If this is set, the array's item with this label is meant instead of `task`."""


class StreamPending(Reply, frozen=True):
    """Names the attempt to which a stream will lead. The stream is open once a segment comes."""

    attempt: AttemptKey
    machine: str


class StreamOffer(Reply, frozen=True):
    """Asks an agent, on its control connection, to join a stream."""

    stream: Hex
    attempt: AttemptKey
    target: StreamTarget


class JoinStream(Request, frozen=True):
    """Makes this connection the agent's end of a stream. The reply is `Done`, to one connection only."""

    stream: Hex


class Segment(Struct, frozen=True):
    """A piece of a stream. Its counts let each end notice a loss, and send no more than the other takes."""

    sent: Amount
    """The sender has sent this many segments with data, including this one."""
    taken: Amount
    """The sender has passed on this many of the other end's."""
    data: Annotated[bytes, Meta(max_length=SEGMENT_BYTES_MAX)] | None = None
    """Empty data means that no more will follow. A segment with none only tells the counts."""


class SendSegment(Request, frozen=True):
    """Sends a segment to the other end. It has no reply."""

    segment: Segment


class RelayedSegment(Reply, frozen=True):
    segment: Segment


class CloseStream(Request, frozen=True):
    """Ends a stream. The reply is `Done`."""

    failure: Failure | None = None


class StreamClosed(Reply, frozen=True):
    """Tells one end that the other, or the home, has ended the stream."""

    failure: Failure | None = None


StreamRequest = OpenStream | JoinStream | SendSegment | CloseStream
