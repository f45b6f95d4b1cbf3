"""Carries the bytes of a socket over a stream, so that both ends of a stream work with plain sockets.

An end sends only a few segments ahead of what the other has passed on. So a reader that stalls holds up its
own stream, and the home keeps almost nothing for it.
"""

import contextlib
import socket
import struct
import sys
import time
from collections import deque
from collections.abc import Callable

from harvester.errors import ErrorCode, HarvesterError, RequestError, Unreachable
from harvester.protocol import codec
from harvester.protocol.failover import LeaderConnection
from harvester.protocol.messages import (
    SEGMENT_BYTES_MAX,
    CloseStream,
    Done,
    Failure,
    RelayedSegment,
    Reply,
    Request,
    Segment,
    SendSegment,
    StreamClosed,
)
from harvester.protocol.transport import Endpoint

SILENCE_S = 30.0
"""A stream is broken if one end has not been heard for this long."""
_KEEPALIVE_S = 1.0
_KEEPALIVE_BEHIND_DATA_S = SILENCE_S / 3
"""On a slow link keepalives queue up behind the data, so they are rare while some is on its way."""
_WINDOW = 4
"""ZeroMQ drops what does not fit its queue, of which only half is sure to be free.

That half holds this many segments, and as many acknowledgements.
"""
_CLOSING_S = 2.0
_LINGER_FOR_NO_TIME = struct.pack("HH" if sys.platform == "win32" else "ii", 1, 0)


class StreamBroken(HarvesterError):
    """A stream has ended before all of its data had come."""


class StreamEnd:
    """One end of a stream. Only one thread at a time may use it."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._connection = LeaderConnection(endpoint)
        self._arrived: deque[memoryview] = deque()
        self._sent = 0
        self._taken_there = 0
        self._received = 0
        self._taken = 0
        self._has_sent_all = False
        self._has_received_all = False
        self._is_local_reading = True
        self._closure: StreamClosed | None = None
        self._heard_at = time.monotonic()
        self._spoke_at = 0.0

    def send(self, request: Request) -> None:
        self._connection.send(codec.encode(codec.UNASKED, request))

    def receive(self, timeout_s: float) -> Reply | None:
        """Returns the next message, or None after the timeout. A refusal is raised."""
        frame = self._connection.receive(timeout_s)
        reply = codec.decode(frame, Reply) if frame else None
        match reply:
            case Failure(cause, message):
                raise RequestError(message, cause)
            case RelayedSegment(segment):
                self._accept(segment)
            case StreamClosed():
                self._closure = reply
        return reply

    def carry(self, local: socket.socket, is_cut_off: Callable[[], bool] = lambda: False) -> None:
        """Passes bytes both ways until the stream ends, and then closes it and the socket.

        If the stream breaks, a TCP socket is reset, so that its peer does not take the data to be whole. A
        Unix socket cannot be reset, so a protocol that runs over one must mark the end of its own data.

        `is_cut_off` is asked when the socket's data ends. If its peer was killed, that breaks the stream.
        """
        local.setblocking(False)
        self._heard_at = time.monotonic()
        try:
            # The user's end takes the first segment to mean that the stream is open.
            self._send_segment(None)
            while not (self._closure or self._is_finished):
                self._take_turn(local, is_cut_off)
            if self._closure:
                self._pass_on_the_rest(local, self._closure)
        except (HarvesterError, OSError) as error:
            with contextlib.suppress(OSError):
                local.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _LINGER_FOR_NO_TIME)
            self.close(Failure(ErrorCode.TOO_EARLY, "the other end of the stream has gone"))
            raise StreamBroken(str(error)) from error
        else:
            self.close()
        finally:
            local.close()

    def close(self, failure: Failure | None = None) -> None:
        """Waits for the home's answer, because closing the connection drops whatever has not left yet."""
        with contextlib.closing(self._connection), contextlib.suppress(HarvesterError):
            if self._closure is None:
                self.send(CloseStream(failure))
                while not isinstance(self.receive(_CLOSING_S), Done | StreamClosed | None):
                    pass

    @property
    def _is_finished(self) -> bool:
        has_passed_all_on = self._has_received_all and not self._arrived
        return self._has_sent_all and (has_passed_all_on or not self._is_local_reading)

    def _take_turn(self, local: socket.socket, is_cut_off: Callable[[], bool]) -> None:
        may_send = not self._has_sent_all and self._sent - self._taken_there < _WINDOW
        self._connection.wait(_KEEPALIVE_S, local.fileno(), to_read=may_send, to_write=bool(self._arrived))
        while self.receive(0):
            if self._closure:
                return
        with contextlib.suppress(BlockingIOError):
            if may_send:
                data = local.recv(SEGMENT_BYTES_MAX)
                if not data and is_cut_off():
                    raise StreamBroken("the stream was cut off")
                self._send_segment(data)
        taken_before = self._taken
        with contextlib.suppress(BlockingIOError):
            self._pass_on(local)
        if self._taken > taken_before:
            self._send_segment(None)
        self._keep_alive()

    def _accept(self, segment: Segment) -> None:
        self._heard_at = time.monotonic()
        self._taken_there = segment.taken
        if segment.data is not None:
            self._received += 1
            self._arrived.append(memoryview(segment.data))
            self._has_received_all = not segment.data
        if segment.sent != self._received or len(self._arrived) > _WINDOW:
            raise StreamBroken("a part of the stream was lost")

    def _pass_on(self, local: socket.socket) -> None:
        if self._has_sent_all and not self._has_received_all:
            self._write(local, memoryview(b""))  # This finds out whether the socket's peer has closed it.
        while self._arrived:
            if data := self._arrived[0]:
                self._arrived[0] = data[self._write(local, data) :]
            else:
                with contextlib.suppress(OSError):
                    local.shutdown(socket.SHUT_WR)
            if not self._arrived[0]:
                self._arrived.popleft()
                self._taken += 1

    def _write(self, local: socket.socket, data: memoryview) -> int:
        """Drops the data if the socket's peer has stopped reading, since its answer must still arrive."""
        try:
            return local.send(data)
        except ConnectionError:
            self._is_local_reading = False
            return len(data)

    def _pass_on_the_rest(self, local: socket.socket, closure: StreamClosed) -> None:
        """Delivers what came before the stream was closed, and raises unless that was all."""
        with contextlib.suppress(OSError):
            local.shutdown(socket.SHUT_RD)
        local.settimeout(None if self._has_received_all else _CLOSING_S)
        with contextlib.suppress(TimeoutError):
            self._pass_on(local)
        if not self._has_received_all:
            raise StreamBroken(closure.failure.message if closure.failure else "the stream was closed")

    def _send_segment(self, data: bytes | None) -> None:
        if data is not None:
            self._sent += 1
            self._has_sent_all = not data
        self.send(SendSegment(Segment(self._sent, self._taken, data)))
        self._spoke_at = time.monotonic()

    def _keep_alive(self) -> None:
        now = time.monotonic()
        if now - self._heard_at > SILENCE_S:
            raise Unreachable("the other end of the stream has stopped answering")
        period_s = _KEEPALIVE_S if self._taken_there == self._sent else _KEEPALIVE_BEHIND_DATA_S
        if now - self._spoke_at >= period_s:
            self._send_segment(None)
