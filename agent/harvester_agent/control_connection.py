"""Keeps the control connection to one coordinator: reports go out, and orders come in."""

import logging
import random
import threading
import time
from collections.abc import Callable
from contextlib import closing

from harvester.errors import ErrorCode, HarvesterError, RequestError, Unreachable
from harvester.host.inbox import Inbox
from harvester.protocol import codec
from harvester.protocol.address import Address
from harvester.protocol.failover import LeaderConnection
from harvester.protocol.messages import Failure, Orders, Reply, Report, ReportRequest, StreamOffer
from harvester.protocol.transport import Endpoint
from harvester_agent import clock
from harvester_agent.core import events
from harvester_agent.core.events import Event

_SILENCE_S = 10.0
_QUIET_WAIT_S = 600.0
_RETRY_FIRST_S = 0.05
_RETRY_MAX_S = 2.0
_EXPECTED = (Orders, Failure, ReportRequest, StreamOffer)

_log = logging.getLogger(__name__)


class ControlConnection:
    """A thread that holds one connection, and reconnects until it is closed."""

    def __init__(
        self,
        home: str,
        endpoint: Endpoint,
        post: Callable[[Event], None],
        on_refusal: Callable[[str, RequestError], bool],
        on_offer: Callable[[str, StreamOffer], None],
    ) -> None:
        """`on_refusal` returns whether to go on trying."""
        self.is_connected = False
        self.condition = f"calling the coordinator at {endpoint.addresses}"
        self._home = home
        self._endpoint = endpoint
        self._tell = post
        self._on_refusal = on_refusal
        self._on_offer = on_offer
        self._reports: Inbox[Report | None] = Inbox()
        self._is_closed = False
        self._pause_s = _RETRY_FIRST_S
        self._longest_pause_s = _RETRY_MAX_S
        threading.Thread(target=self._run, name=f"link-{home}", daemon=True).start()

    def send(self, report: Report) -> None:
        self._reports.put(report)

    def close(self) -> None:
        self._is_closed = True
        self._reports.put(None)

    def _post(self, event: Event) -> None:
        if not self._is_closed:
            self._tell(event)

    def _run(self) -> None:
        while not self._is_closed:
            try:
                with closing(LeaderConnection(self._endpoint)) as connection:
                    self._converse(connection)
            except RequestError as refusal:
                self._post(events.Disconnected(self._home))
                if not self._on_refusal(self._home, refusal):
                    return
                self._describe(False, f"{refusal}; trying again")
            except HarvesterError as error:
                self._describe(False, f"{error}; trying again")
                self._post(events.Disconnected(self._home))
            time.sleep(self._pause_s * random.uniform(0.5, 1.5))  # A lab's agents must not call in step.
            self._pause_s = min(2 * self._pause_s, self._longest_pause_s)
        self._reports.close()

    def _converse(self, connection: LeaderConnection) -> None:
        self._reports.take_all()
        self._post(events.Connected(self._home))
        unanswered_since: float | None = None
        while not self._is_closed:
            wait_s = _QUIET_WAIT_S if unanswered_since is None else _SILENCE_S
            if frame := connection.receive(wait_s, self._reports.fileno()):
                unanswered_since = None
                self._hear(codec.decode_one_of(frame, *_EXPECTED), connection.address)
            if unanswered_since is not None and clock.now() - unanswered_since > _SILENCE_S:
                raise Unreachable(f"the coordinator at {connection.address} has stopped answering")
            if (reports := self._reports.take_all()) and reports[-1]:
                connection.send(codec.encode(codec.UNASKED, reports[-1]))  # Each holds the whole state.
                unanswered_since = unanswered_since or clock.now()

    def _hear(self, reply: Reply, address: Address) -> None:
        match reply:
            case Orders():
                self._pause_s = max(_RETRY_FIRST_S, reply.reconnect_s)
                self._longest_pause_s = min(max(_RETRY_MAX_S, reply.reconnect_s), reply.heartbeat_s)
                self._describe(True, f"connected to the coordinator at {address}")
                self._post(events.Ordered(self._home, reply))
            case Failure(ErrorCode.DISK | ErrorCode.BUSY, message):
                self._describe(True, message)
            case Failure(ErrorCode.VERSION, message):
                raise Unreachable(message)  # Guests run on, and results wait, until one side is upgraded.
            case ReportRequest():
                self._post(events.Connected(self._home))
            case StreamOffer():
                self._on_offer(self._home, reply)
            case Failure(cause, message):
                raise RequestError(message, cause)

    def _describe(self, is_connected: bool, condition: str) -> None:
        if condition != self.condition:
            _log.info("%s", condition)
        self.is_connected = is_connected
        self.condition = condition
