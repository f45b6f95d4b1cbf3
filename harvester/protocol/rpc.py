"""Sends requests and awaits their replies, over a connection that may break at any moment."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Self, TypeVar

from harvester.errors import ErrorCode, HarvesterError, RequestError, Unreachable
from harvester.protocol import codec
from harvester.protocol.failover import LeaderConnection
from harvester.protocol.messages import Failure, Reply, Request
from harvester.protocol.transport import Endpoint

WINDOW = 4
"""This many requests may be in flight, so a slow reader takes only so much of its peer's memory."""

_SILENCE_S = 15.0
_RETRY_FIRST_S = 0.05
_RETRY_MAX_S = 1.0

_Reply = TypeVar("_Reply", bound=Reply)

OnTrouble = Callable[[HarvesterError, float], None]
"""Gets the error and how long the trouble has lasted. It returns to try again, or raises to give up."""


class RpcClient:
    """A client for one thread.

    It connects when first used, and repeats unanswered requests after reconnecting.
    """

    def __init__(self, endpoint: Endpoint, on_trouble: OnTrouble) -> None:
        self.replies = 0
        self._on_trouble = on_trouble
        self.endpoint = endpoint
        self._connection: LeaderConnection | None = None
        self._numbers = itertools.count(1)
        self._silence_s = _SILENCE_S

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def call(self, request: Request, expected: type[_Reply]) -> _Reply:
        return next(self.call_all([request], expected))

    def call_all(self, requests: Iterable[Request], expected: type[_Reply]) -> Iterator[_Reply]:
        """Sends the requests, a window at a time, and yields the replies in the order that they arrive."""
        remaining = iter(requests)
        waiting: dict[int, bytearray] = {}
        unsent: set[int] = set()
        while True:
            for request in itertools.islice(remaining, WINDOW - len(waiting)):
                number = next(self._numbers)
                waiting[number] = codec.encode(number, request)
                unsent.add(number)
            if not waiting:
                return
            yield self._next_reply(waiting, unsent, expected)

    def close(self) -> None:
        connection = self._connection
        self._connection = None
        if connection is not None:
            connection.close()

    def _next_reply(self, waiting: dict[int, bytearray], unsent: set[int], expected: type[_Reply]) -> _Reply:
        began = time.monotonic()
        pause_s = _RETRY_FIRST_S
        while True:
            trouble: HarvesterError
            try:
                number, frame = self._exchange(waiting, unsent)
            except Unreachable as error:
                self.close()
                unsent.update(waiting)
                trouble = error
            else:
                reply = codec.decode_reply(frame, expected)
                if not isinstance(reply, Failure):
                    del waiting[number]
                    self.replies += 1
                    return reply
                trouble = RequestError(reply.message, reply.cause)
                if reply.cause is not ErrorCode.BUSY:
                    raise trouble
                unsent.add(number)
            self._on_trouble(trouble, time.monotonic() - began)
            time.sleep(pause_s)
            pause_s = min(2 * pause_s, _RETRY_MAX_S)

    def _exchange(self, waiting: dict[int, bytearray], unsent: set[int]) -> tuple[int, memoryview]:
        if self._connection is None:
            self._connection = LeaderConnection(self.endpoint)
        for number in sorted(unsent):
            self._connection.send(waiting[number])
        unsent.clear()
        deadline = time.monotonic() + self._silence_s
        while (left_s := deadline - time.monotonic()) > 0:
            if (frame := self._connection.receive(left_s)) and (number := codec.header(frame)[1]) in waiting:
                return number, frame
        self._silence_s = min(2 * self._silence_s, 8 * _SILENCE_S)  # The link may just be slow.
        raise Unreachable(f"the coordinator at {self._connection.address} has stopped answering")
