"""The frames that the stream of `harvester exec` carries. Each is a kind, a length and that many bytes."""

import socket
import struct
from enum import IntEnum

from harvester.errors import HarvesterError

DATA_BYTES_MAX = 64 << 10
INPUT_BYTES_AHEAD = 8 * DATA_BYTES_MAX
"""The user sends no more input than this beyond what has been taken. So the agent can always read on, and
notices a resized window or a user who has gone, even while the command reads nothing.
"""
WINDOW = struct.Struct("!HH")
"""A terminal has this many rows and columns."""
NUMBER = struct.Struct("!I")

_HEADER = struct.Struct("!BI")


class Kind(IntEnum):
    INPUT = 1
    """The user sends this. With no data, it ends the input."""
    RESIZED = 2
    """The user sends this, with a `WINDOW`."""
    RUNNING = 3
    """The command has started, or goes on."""
    WAITING = 4
    """The command does not run for now. The text says why."""
    TAKEN = 5
    """The command has taken this `NUMBER` of bytes of its input."""
    STDOUT = 6
    STDERR = 7
    EXITED = 8
    """The command has ended with this `NUMBER`. It is the last frame."""
    FAILED = 9
    """The command was killed or could not start. The text says why, and it is the last frame."""


_KINDS = {kind.value: kind for kind in Kind}


class FrameSocket:
    """Sends and receives frames on a socket. One thread may do each."""

    def __init__(self, stream: socket.socket) -> None:
        self._stream = stream
        self._unread = bytearray()

    def fileno(self) -> int:
        return self._stream.fileno()

    def send(self, kind: Kind, data: bytes = b"") -> None:
        self._stream.sendall(_HEADER.pack(kind, len(data)) + data)

    def receive(self) -> list[tuple[Kind, bytes]]:
        """Reads once, and returns the frames that are whole by then. At the stream's end it raises."""
        if not (data := self._stream.recv(2 * DATA_BYTES_MAX)):
            raise ConnectionAbortedError
        self._unread += data
        frames = []
        while len(self._unread) >= _HEADER.size:
            kind, length = _HEADER.unpack_from(self._unread)
            if kind not in _KINDS or length > DATA_BYTES_MAX:
                raise HarvesterError("the stream holds a malformed frame")
            if len(self._unread) < (end := _HEADER.size + length):
                break
            frames.append((_KINDS[kind], bytes(self._unread[_HEADER.size : end])))
            del self._unread[:end]
        return frames


def unpack(layout: struct.Struct, data: bytes) -> tuple[int, ...]:
    if len(data) != layout.size:
        raise HarvesterError("the stream holds a malformed frame")
    return layout.unpack(data)
