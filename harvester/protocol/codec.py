"""Encodes frames. A frame is the protocol's version, a request number, and one message in MessagePack.

The header and `Failure` are the same in every version, so that a mismatch can always be explained.
"""

import struct
from functools import cache, reduce
from operator import or_
from typing import Any, TypeVar

import msgspec

from harvester.errors import HarvesterError
from harvester.protocol import messages
from harvester.protocol.messages import Failure, Message, Reply, Request

PROTOCOL = 3
REQUEST_BYTES_MAX = 2 << 20
REPLY_BYTES_MAX = 16 << 20
UNASKED = 0
"""This is the request number of a message that neither awaits nor gives an answer."""

_HEADER = struct.Struct(">HI")
_ENCODER = msgspec.msgpack.Encoder()
_Kind = TypeVar("_Kind", bound=Message)
_Reply = TypeVar("_Reply", bound=Reply)


class Malformed(HarvesterError):
    """A frame cannot be decoded, or holds something that makes no sense."""


def encode(number: int, message: Message) -> bytearray:
    frame = bytearray(_HEADER.pack(PROTOCOL, number))
    _ENCODER.encode_into(message, frame, _HEADER.size)  # Joining the two would copy each chunk again.
    return frame


def header(frame: bytes | bytearray | memoryview) -> tuple[int, int]:
    """Returns a frame's protocol version and request number."""
    if len(frame) < _HEADER.size:
        raise Malformed("a message is too short")
    version, number = _HEADER.unpack_from(frame)
    return version, number


def is_understood(frame: bytes | bytearray | memoryview) -> bool:
    """Says whether a request is of this protocol, or is one of those that are the same in all."""
    if header(frame)[0] == PROTOCOL:
        return True
    try:
        return isinstance(decode(frame, Request), messages.IN_EVERY_PROTOCOL)
    except Malformed:
        return False


def decode(frame: bytes | bytearray | memoryview, kind: type[_Kind]) -> _Kind:
    """Reads any direct subclass of `kind`."""
    decoder: msgspec.msgpack.Decoder[_Kind] = _decoder_of_subclasses(kind)
    return _decode(frame, decoder)


def decode_reply(frame: bytes | bytearray | memoryview, expected: type[_Reply]) -> _Reply | Failure:
    """Reads the answer to one request. Preparing to read every kind of reply would delay a command."""
    if expected is Reply:
        return decode(frame, expected)
    reply: _Reply | Failure = decode_one_of(frame, expected, Failure)
    return reply


def decode_one_of(frame: bytes | bytearray | memoryview, *kinds: type) -> Any:
    """Reads a message of one of these kinds, and loads no other topic's."""
    return _decode(frame, _decoder_of(reduce(or_, kinds)))


def _decode(frame: bytes | bytearray | memoryview, decoder: "msgspec.msgpack.Decoder[_Kind]") -> _Kind:
    try:
        return decoder.decode(memoryview(frame)[_HEADER.size :])
    except (ValueError, RecursionError) as error:
        raise Malformed(f"a message is malformed: {error}") from error


@cache
def _decoder_of_subclasses(kind: type[_Kind]) -> "msgspec.msgpack.Decoder[_Kind]":
    messages.load_every_topic()
    return msgspec.msgpack.Decoder(reduce(or_, kind.__subclasses__()))


@cache
def _decoder_of(union: Any) -> "msgspec.msgpack.Decoder[Any]":
    return msgspec.msgpack.Decoder(union)
