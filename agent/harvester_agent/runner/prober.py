"""Tries a service's probe again and again, and tells the core what came of each try."""

import contextlib
import http.client
import socket
import threading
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
_BODY_BYTES_MAX = 1 << 20


class Prober:
    """Probes on a thread of its own, and only while the job is at work."""

    def __init__(
        self,
        key: AttemptKey,
        probe: Probe,
        connect: Callable[[int], socket.socket],
        working_spell: Callable[[], object | None],
        post: Callable[[events.Event], None],
    ) -> None:
        """`working_spell` returns a value that stays the same until the job next stands still, or None."""
        self._key = key
        self._probe = probe
        self._connect = connect
        self._working_spell = working_spell
        self._post = post
        self._closed = threading.Event()
        threading.Thread(target=self._run, name=f"prober-{key}", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _run(self) -> None:
        priority.lower_this_thread()
        pause_s = _WHILE_STARTING_S
        while not self._closed.wait(pause_s):
            if (spell := self._working_spell()) is None:
                continue
            failure = self._try()
            if spell == self._working_spell():  # A job that stood still meanwhile is not to blame.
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
            # A server logs an error if its answer is not read.
            with contextlib.suppress(OSError, ValueError, http.client.HTTPException):
                response.read(_BODY_BYTES_MAX)
            is_good = HTTPStatus.OK <= response.status < HTTPStatus.BAD_REQUEST
            return "" if is_good else f"GET {self._probe.path} was answered with {response.status}"
