"""The messages that a stream to a job's files carries. The user asks, and the agent answers each question.

A long answer comes in pages, and each further page is asked for with `NextPage`.
"""

import os
import struct
from enum import StrEnum
from io import BufferedIOBase
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from harvester.model import LongText
from harvester.protocol.codec import Malformed
from harvester_checkpoint.store.manifest import Mode, Nanoseconds

PAGE_BYTES_MAX = 1 << 20
PAGE_FILES_MAX = 200
PATH_BYTES_MAX = 4096
_MESSAGE_BYTES_MAX = 2 << 20
_LENGTH = struct.Struct(">I")

_Path = Annotated[bytes, Meta(max_length=PATH_BYTES_MAX)]
_Offset = Annotated[int, Meta(ge=0, le=2**63 - 1)]


class FileKind(StrEnum):
    FILE = "file"
    FOLDER = "folder"
    LINK = "link"
    OTHER = "other"
    """It is a named pipe, a socket or a device."""


class FileInfo(Struct, frozen=True):
    """Describes one entry of a job's folder. A decoded one has a plain name, which is no path."""

    raw_name: _Path
    kind: FileKind
    size: _Offset = 0
    mtime_ns: Nanoseconds | None = None
    mode: Mode | None = None
    raw_target: _Path = b""
    """A link points at this."""
    is_sparse: bool = False

    def __post_init__(self) -> None:
        if self.raw_name in (b"", b".", b"..") or b"/" in self.raw_name or b"\0" in self.raw_name:
            raise ValueError(f"{self.raw_name[:80]!r} is no file's name")
        if b"\0" in self.raw_target or (self.kind is FileKind.LINK) != bool(self.raw_target):
            raise ValueError(f"{self.raw_target[:80]!r} is no link's target")

    @property
    def name(self) -> str:
        return os.fsdecode(self.raw_name)

    @property
    def target(self) -> str | None:
        return os.fsdecode(self.raw_target) or None

    @property
    def modified_at(self) -> float | None:
        return None if self.mtime_ns is None else self.mtime_ns / 1e9


class _Message(Struct, frozen=True, tag=True):
    pass


class Describe(_Message, frozen=True):
    """Asks for a page with the one entry to which a path leads."""

    path: _Path


class ListFolder(_Message, frozen=True):
    path: _Path


class ReadFile(_Message, frozen=True):
    """Asks for a file's bytes, up to its present size. All pages come from the file that was opened."""

    path: _Path
    offset: _Offset
    length: _Offset


class NextPage(_Message, frozen=True):
    pass


class Page(_Message, frozen=True):
    files: tuple[FileInfo, ...] = ()
    data: bytes = b""
    is_last: bool = True


class Refusal(_Message, frozen=True):
    reason: LongText
    is_missing: bool = False


Question = Describe | ListFolder | ReadFile | NextPage
Answer = Page | Refusal


def encode(message: Question | Answer) -> bytes:
    body = msgspec.msgpack.encode(message)
    return _LENGTH.pack(len(body)) + body


def receive_question(source: BufferedIOBase) -> Question:
    question: Question = _receive(source, Question)
    return question


def receive_answer(source: BufferedIOBase) -> Answer:
    answer: Answer = _receive(source, Answer)
    return answer


def _receive(source: BufferedIOBase, kind: object) -> Any:
    """Raises `EOFError` if the stream ends before the whole message has come."""
    (length,) = _LENGTH.unpack(_read_exactly(source, _LENGTH.size))
    if length > _MESSAGE_BYTES_MAX:
        raise Malformed("a message about a job's files is too long")
    try:
        return msgspec.msgpack.decode(_read_exactly(source, length), type=kind)
    except (ValueError, RecursionError) as error:
        raise Malformed(f"a message about a job's files is malformed: {error}") from error


def _read_exactly(source: BufferedIOBase, length: int) -> bytes:
    if len(data := source.read(length)) < length:
        raise EOFError
    return data
