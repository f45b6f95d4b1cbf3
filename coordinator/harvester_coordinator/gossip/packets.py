"""The messages between coordinators. None gets a reply as a request would, and any may be lost."""

from typing import Annotated

from msgspec import Meta, Struct

from harvester.model import Amount, LongText, ShortText
from harvester.protocol.messages import Request

BODY_BYTES_MAX = 4000
BUCKETS = 256
FINGERPRINTS_MAX = 512
MACHINES_MAX = 16
NO_AUTHOR = ""
"""This is the author of a fact that proves itself, such as a signed revocation."""


class Fact(Struct, frozen=True, array_like=True, gc=False):
    """One coordinator's latest word on one topic. A higher version replaces a lower."""

    author: ShortText
    topic: Annotated[str, Meta(max_length=80)]
    version: Amount
    body: Annotated[bytes, Meta(max_length=BODY_BYTES_MAX)]
    """This is empty for a fact that is withdrawn."""

    def beats(self, other: "Fact") -> bool:
        """Says whether this fact replaces another with the same author and topic."""
        return self.version > other.version or (self.version == other.version and self.body > other.body)


class GossipMessage(Struct, frozen=True, tag=True, array_like=True):
    pass


# Probing


class Ping(GossipMessage, frozen=True):
    number: Amount
    on_behalf_of: ShortText = ""


class Ack(GossipMessage, frozen=True):
    number: Amount
    checksum: int
    """This is the checksum of all facts that the sender knows."""
    on_behalf_of: ShortText = ""


class PingRequest(GossipMessage, frozen=True):
    number: Amount
    target: ShortText


# Repair


class SyncDigest(GossipMessage, frozen=True):
    sums: Annotated[bytes, Meta(min_length=4 * BUCKETS, max_length=4 * BUCKETS)]


class SyncKeys(GossipMessage, frozen=True):
    buckets: Annotated[bytes, Meta(max_length=BUCKETS)]
    fingerprints: Annotated[tuple[int, ...], Meta(max_length=FINGERPRINTS_MAX)]
    is_answer: bool = False


class SyncFacts(GossipMessage, frozen=True):
    pass


# Sharing machines


class Poll(GossipMessage, frozen=True):
    pass


class FreeMachines(GossipMessage, frozen=True):
    machines: Annotated[tuple[ShortText, ...], Meta(max_length=MACHINES_MAX)]
    """The sender would lend these, and the packet's facts describe them.

    It answers a poll, or comes unasked.
    """
    unlisted: Annotated[tuple[Fact, ...], Meta(max_length=MACHINES_MAX)] = ()
    """These ads describe the machines that the gossip does not carry. They are not passed on."""


class Borrow(GossipMessage, frozen=True):
    machines: Annotated[tuple[tuple[ShortText, Amount], ...], Meta(max_length=MACHINES_MAX)]
    """Each machine comes with the cpus that are wanted of it."""


class Declined(GossipMessage, frozen=True):
    machines: Annotated[tuple[tuple[ShortText, LongText], ...], Meta(max_length=MACHINES_MAX)]


Sharing = Poll | FreeMachines | Borrow | Declined
Said = Ping | Ack | PingRequest | SyncDigest | SyncKeys | SyncFacts | Sharing


class Packet(Request, frozen=True):
    said: Said
    facts: Annotated[list[Fact], Meta(max_length=1024)]
