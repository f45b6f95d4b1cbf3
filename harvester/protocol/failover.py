"""Connects to whichever of a site's addresses its leader is at, and notices when another takes over.

Only a running leader completes a handshake. A standby refuses it, and a paused or absent machine leaves it
unanswered. So the addresses are tried side by side, and the first handshake to succeed wins.
"""

import contextlib
import queue
import threading
import time
from typing import NamedTuple

from harvester.errors import HarvesterError, RequestError, StandingBy, Unreachable
from harvester.protocol import codec
from harvester.protocol.address import Address
from harvester.protocol.messages import Greeting, Hello, Reply
from harvester.protocol.transport import Connection, Endpoint

_HEAD_START_S = 0.2
"""Each address is called this long before the next, so that a healthy site costs one handshake."""
_CALL_AGAIN_S = 0.5
_QUIET_S = 3.0
"""A leader that has standbys is asked whether it is there after this much silence."""
_ANSWER_S = 1.0
"""If it has not answered after this long, the other addresses are searched for a successor this often."""
_HELLO_NUMBER = 0xFFFF_FFFF
_HELLO = codec.encode(_HELLO_NUMBER, Hello())

_last_leaders: dict[bytes, Address] = {}
"""Maps each site's key to the address at which this process last reached it."""


class LeaderConnection:
    """One connection to a site's leader. After an error, close it and make another."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._addresses = endpoint.current_addresses()
        self.address, self._connection = _call_first_to_answer(endpoint, self._addresses)
        self._epoch: int | None = None
        """This is None until the leader has greeted us, and 0 if it can have no standby."""
        self._is_superseded = threading.Event()
        self._search: threading.Thread | None = None
        self._has_asked = False
        self._check_at = 0.0
        self._say_hello()

    def send(self, frame: bytes | bytearray) -> None:
        self._connection.send(frame)

    def receive(self, timeout_s: float, wake: int | None = None) -> memoryview | None:
        """Returns the next frame, or None if there is none yet.

        It waits no longer than the timeout, or than until the descriptor `wake` can be read.
        """
        deadline = time.monotonic() + timeout_s
        while True:
            wait_until = min(deadline, self._check_at) if self._may_be_superseded else deadline
            frame = self._connection.receive(wait_until - time.monotonic(), wake)
            if frame is not None:
                self._has_asked = False
                self._check_at = time.monotonic() + _QUIET_S
                if codec.header(frame)[1] != _HELLO_NUMBER:
                    return frame
                self._hear_greeting(codec.decode_reply(frame, Greeting))
                continue
            now = time.monotonic()
            if self._may_be_superseded and now >= self._check_at:
                self._check_on_leader()
            if now < wait_until or now >= deadline:
                return None

    def wait(self, timeout_s: float, descriptor: int, *, to_read: bool, to_write: bool) -> None:
        """Waits until there may be something to receive, or the descriptor is ready for what is asked."""
        self._connection.wait(timeout_s, descriptor, to_read=to_read, to_write=to_write)

    def close(self) -> None:
        self._connection.close()

    @property
    def _may_be_superseded(self) -> bool:
        return len(self._addresses) > 1 and self._epoch != 0

    def _say_hello(self) -> None:
        self._has_asked = True
        self._check_at = time.monotonic() + _ANSWER_S
        with contextlib.suppress(Unreachable):  # If the queue is full, the requests in it serve as well.
            self._connection.send(_HELLO)

    def _hear_greeting(self, reply: Reply) -> None:
        if not isinstance(reply, Greeting):
            return  # The caller's own request will be refused too, with the reason.
        if self._epoch is None and self._endpoint.source:
            self._endpoint.source.learn(reply.addresses)
            self._addresses = self._endpoint.current_addresses()
        self._epoch = reply.epoch

    def _check_on_leader(self) -> None:
        """Silence alone ends no connection, because a busy leader or a slow link looks the same."""
        if self._is_superseded.is_set():
            raise Unreachable(f"the coordinator at {self.address} is silent, and another has taken over")
        if not self._has_asked:
            self._say_hello()
            return
        self._check_at = time.monotonic() + _ANSWER_S
        if not (self._search and self._search.is_alive()):
            self._search = threading.Thread(target=self._look_for_successor, name="dial", daemon=True)
            self._search.start()

    def _look_for_successor(self) -> None:
        """Runs on a thread of its own. Another address of the same leader tells the same epoch."""
        others = tuple(each for each in self._addresses if each != self.address)
        with contextlib.suppress(HarvesterError):
            _, connection = _call_first_to_answer(self._endpoint, others)
            with contextlib.closing(connection):
                connection.send(_HELLO)
                frame = connection.receive(_QUIET_S)
                reply = codec.decode_reply(frame, Greeting) if frame else None
            if isinstance(reply, Greeting) and reply.epoch > (self._epoch or 0):
                self._is_superseded.set()


class _Reached(NamedTuple):
    address: Address
    connection: Connection


def _call_first_to_answer(endpoint: Endpoint, addresses: tuple[Address, ...]) -> _Reached:
    if len(addresses) == 1:
        reached = _Reached(addresses[0], Connection(endpoint.at(addresses[0])))
    else:
        last = _last_leaders.get(endpoint.server_key)
        reached = _Race(endpoint).run(sorted(addresses, key=lambda address: address != last))
    _last_leaders[endpoint.server_key] = reached.address
    return reached


class _Race:
    """Calls each address on a thread of its own, because even looking up a name can take seconds."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._outcomes: queue.SimpleQueue[tuple[Address, Connection | HarvesterError]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._is_over = threading.Event()

    def run(self, addresses: list[Address]) -> _Reached:
        """Returns the first connection to be made. Raises once every address has failed."""
        uncalled = list(addresses)
        errors: dict[Address, HarvesterError] = {}
        try:
            while len(errors) < len(addresses):
                if uncalled:
                    threading.Thread(
                        target=self._call, args=(uncalled.pop(0),), name="dial", daemon=True
                    ).start()
                with contextlib.suppress(queue.Empty):
                    address, outcome = self._outcomes.get(timeout=_HEAD_START_S)
                    if isinstance(outcome, Connection):
                        return _Reached(address, outcome)
                    errors[address] = outcome
        finally:
            self._end()
        raise _most_telling(errors)

    def _call(self, address: Address) -> None:
        """Calls again and again, since a coordinator may start or take over while a silent one is awaited."""
        while True:
            outcome: Connection | HarvesterError
            try:
                outcome = Connection(self._endpoint.at(address))
            except HarvesterError as error:
                outcome = error
            except Exception as error:  # The race must hear of every end, such as a lack of descriptors.
                outcome = Unreachable(f"cannot call the coordinator at {address}: {error}")
            with self._lock:
                if not self._is_over.is_set():
                    self._outcomes.put((address, outcome))
                elif isinstance(outcome, Connection):
                    outcome.close()
            if not isinstance(outcome, Unreachable) or self._is_over.wait(_CALL_AGAIN_S):
                return

    def _end(self) -> None:
        with self._lock:
            self._is_over.set()
        while not self._outcomes.empty():
            if isinstance(surplus := self._outcomes.get()[1], Connection):
                surplus.close()


def _most_telling(errors: dict[Address, HarvesterError]) -> HarvesterError:
    for kind in (RequestError, StandingBy):
        for error in errors.values():
            if isinstance(error, kind):
                return error
    addresses = " or ".join(sorted(map(str, errors)))
    silence = Unreachable(
        f"cannot reach the coordinator at {addresses}; it is down, or the network is in the way"
    )
    return next((error for error in errors.values() if type(error) is not Unreachable), silence)
