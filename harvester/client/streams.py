"""Opens a stream to a running job, as its user."""

import socket
import threading
import time
from typing import NamedTuple, Self

from harvester.errors import ErrorCode, HarvesterError, RequestError
from harvester.protocol.messages import Failure, OpenStream, RelayedSegment, StreamClosed, StreamPending
from harvester.protocol.stream import StreamBroken, StreamEnd
from harvester.protocol.transport import Endpoint

_CLOSING_S = 1.0
_JOINING_S = 15.0


class NotOnAMachine(RequestError):
    """The home has refused a stream, because the job has not started, is between machines or has ended."""


class Opened(NamedTuple):
    end: StreamEnd
    place: StreamPending


def open_stream(endpoint: Endpoint, request: OpenStream) -> Opened:
    """Returns a stream that the job's machine has accepted. Its `end` must soon carry a socket.

    A job that may yet run, but is on no machine just now, is refused with `ErrorCode.TOO_EARLY`.
    """
    end = StreamEnd(endpoint)
    try:
        return Opened(end, _await_machine(end, request))
    except BaseException:
        end.close()
        raise


class JobSocket:
    """A stream to a job in the form of a socket, which a thread of its own carries."""

    def __init__(self, endpoint: Endpoint, request: OpenStream) -> None:
        end, self.place = open_stream(endpoint, request)
        self.socket, far = socket.socketpair()
        self._failure: HarvesterError | None = None
        self._thread = threading.Thread(target=self._carry, args=(end, far), name="stream", daemon=True)
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.socket.close()

    def why_it_ended(self) -> HarvesterError:
        """Closes the socket, and returns the error for a stream that has ended too soon."""
        self.socket.close()
        self._thread.join(_CLOSING_S)
        return self._failure or StreamBroken(f"{self.place.machine} has closed the stream")

    def _carry(self, end: StreamEnd, far: socket.socket) -> None:
        try:
            end.carry(far)
        except StreamBroken as error:
            self._failure = error


def _await_machine(end: StreamEnd, request: OpenStream) -> StreamPending:
    deadline = time.monotonic() + _JOINING_S
    pending = None
    end.send(request)
    while (left_s := deadline - time.monotonic()) > 0:
        try:
            reply = end.receive(left_s)
        except RequestError as refusal:
            if refusal.cause in (ErrorCode.TOO_EARLY, ErrorCode.ENDED):
                raise NotOnAMachine(str(refusal), refusal.cause) from None
            raise
        match reply:
            case StreamPending():
                pending = reply
            case RelayedSegment() if pending:
                return pending
            case StreamClosed(failure):
                failure = failure or Failure(ErrorCode.TOO_EARLY, "the stream was closed")
                raise RequestError(failure.message, failure.cause)
    who = pending.machine if pending else "the coordinator"
    raise RequestError(f"{who} does not answer; try again later", ErrorCode.TOO_EARLY)
