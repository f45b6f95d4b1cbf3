"""Encodes frames. A frame is the protocol's version, a request number, and one message in MessagePack.

The header and `Failure` are the same in every version, so that a mismatch can always be explained.
"""

import struct
from functools import cache, reduce
from operator import or_
from typing import TypeVar

import msgspec

from harvester.errors import HarvesterError
from harvester.protocol.messages import IN_EVERY_PROTOCOL, Message, Request

PROTOCOL = 3
REQUEST_BYTES_MAX = 2 << 20
REPLY_BYTES_MAX = 16 << 20
UNASKED = 0
"""This is the request number of a message that neither awaits nor gives an answer."""

_HEADER = struct.Struct(">HI")
_Kind = TypeVar("_Kind", bound=Message)


class Malformed(HarvesterError):
    """A frame cannot be decoded, or holds something that makes no sense."""


def encode(number: int, message: Message) -> bytes:
    return _HEADER.pack(PROTOCOL, number) + msgspec.msgpack.encode(message)


def header(frame: bytes | memoryview) -> tuple[int, int]:
    """Returns a frame's protocol version and request number."""
    if len(frame) < _HEADER.size:
        raise Malformed("a message is too short")
    version, number = _HEADER.unpack_from(frame)
    return version, number


def is_understood(frame: bytes | memoryview) -> bool:
    """Says whether a request is of this protocol, or is one of those that are the same in all."""
    if header(frame)[0] == PROTOCOL:
        return True
    try:
        return isinstance(decode(frame, Request), IN_EVERY_PROTOCOL)
    except Malformed:
        return False


def decode(frame: bytes | memoryview, kind: type[_Kind]) -> _Kind:
    """Reads any direct subclass of `kind`."""
    try:
        message: _Kind = _decoder(kind).decode(memoryview(frame)[_HEADER.size :])
    except (ValueError, RecursionError) as error:
        raise Malformed(f"a message is malformed: {error}") from error
    return message


@cache
def _decoder(kind: type[_Kind]) -> "msgspec.msgpack.Decoder[_Kind]":
    return msgspec.msgpack.Decoder(reduce(or_, kind.__subclasses__()))
