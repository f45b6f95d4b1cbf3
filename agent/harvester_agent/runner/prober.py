"""Tries a service's probe again and again, and tells the core what came of each try."""

import contextlib
import http.client
import socket
import threading
import time
from collections.abc import Callable
from http import HTTPStatus

from harvester.errors import RequestError
from harvester.model import AttemptKey, Probe
from harvester_agent.core import events
from harvester_agent.processes import priority

_EVERY_S = 2.0
_WHILE_STARTING_S = 0.25
_ANSWER_S = 10.0
"""A guest runs at idle priority, so it has far longer to answer than a server of its own would."""
_BODY_S = 1.0
"""An answer's body is given up after this long, since it may be a stream that never ends."""
_READ_BYTES = 64 << 10
_BODY_READS_MAX = 64


class Prober:
    """Probes on a thread of its own, and only while the job is at work."""

    def __init__(
        self,
        key: AttemptKey,
        probe: Probe,
        connect: Callable[[int], socket.socket],
        running_mark: Callable[[], object | None],
        post: Callable[[events.Event], None],
    ) -> None:
        """`running_mark` returns a value that stays the same until the job next stands still, or None."""
        self._key = key
        self._probe = probe
        self._connect = connect
        self._running_mark = running_mark
        self._post = post
        self._closed = threading.Event()
        threading.Thread(target=self._run, name=f"prober-{key}", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _run(self) -> None:
        priority.lower_this_thread()
        pause_s = _WHILE_STARTING_S
        while not self._closed.wait(pause_s):
            if (mark := self._running_mark()) is None:
                continue
            failure = self._try()
            if mark == self._running_mark():  # A job that stood still meanwhile is not to blame.
                self._post(events.Probed(self._key, failure))
            if not failure:
                pause_s = _EVERY_S

    def _try(self) -> str:
        """Returns why the probe has failed, which is empty if it has passed."""
        try:
            with self._connect(self._probe.port) as connection:
                return self._get(connection) if self._probe.path else ""
        except RequestError as refusal:
            return str(refusal)
        except TimeoutError:
            return f"GET {self._probe.path} had no answer in {_ANSWER_S:g} s"
        except (OSError, http.client.HTTPException):
            return f"GET {self._probe.path} had no answer in HTTP"

    def _get(self, connection: socket.socket) -> str:
        connection.settimeout(_ANSWER_S)
        client = http.client.HTTPConnection("localhost", self._probe.port)
        client.sock = connection
        client.request(
            "GET", self._probe.path, headers={"User-Agent": "harvester-probe", "Connection": "close"}
        )
        with client.getresponse() as response:
            _skip_body(response)
            is_good = HTTPStatus.OK <= response.status < HTTPStatus.BAD_REQUEST
            return "" if is_good else f"GET {self._probe.path} was answered with {response.status}"


def _skip_body(response: http.client.HTTPResponse) -> None:
    """Reads what the server sends, because it would log an error if nobody did."""
    deadline = time.monotonic() + _BODY_S
    with contextlib.suppress(OSError, ValueError, http.client.HTTPException):
        for _ in range(_BODY_READS_MAX):
            if time.monotonic() > deadline or not response.read1(_READ_BYTES):
                return
