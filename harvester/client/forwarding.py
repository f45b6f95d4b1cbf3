"""Joins each connection to a local port to a port inside a job, wherever that job is at the time."""

import contextlib
import os
import socket
import sys
import threading
import time
from collections import Counter
from dataclasses import dataclass

from msgspec.structs import replace

from harvester.client.streams import open_stream
from harvester.errors import ErrorCode, HarvesterError, RequestError, Unreachable
from harvester.host.terminal import notice
from harvester.model import State
from harvester.model.views import JobView
from harvester.protocol.messages import OpenStream
from harvester.protocol.stream import StreamBroken, StreamEnd
from harvester.protocol.transport import Endpoint
from harvester_checkpoint import tcp_table

_CONNECTIONS_MAX = 100
"""More than these wait in the kernel's queue. The home allows a user only a few more streams."""
_TRY_AGAIN_S = 0.25
_TRY_AGAIN_S_MAX = 1.0
"""Each try takes a new connection to the home, so the pause between tries grows to this."""
_REFUSALS_S = 10.0
"""A connection is closed once the job has refused it for this long. Its server may just be starting."""
_REFUSALS_AFTER_A_WAIT_S = 60.0
"""A job that has only just got a machine may need this long before it listens."""
_AVOIDED_S = 30.0
"""A copy that has not taken a connection is tried last for this long. Its machine may have gone silent."""
_LAST_BYTES_S = 2.0
_PASSING = (ErrorCode.TOO_EARLY, ErrorCode.BUSY)


@dataclass
class _Patience:
    """Decides for how long one connection is tried again although the job refuses it."""

    limit_s: float = _REFUSALS_S
    refused_since: float | None = None

    def note_wait(self) -> None:
        self.limit_s = _REFUSALS_AFTER_A_WAIT_S
        self.refused_since = None

    def has_run_out(self) -> bool:
        self.refused_since = self.refused_since or time.monotonic()
        return time.monotonic() > self.refused_since + self.limit_s


class Forwarder:
    """Serves each connection on a thread of its own. Its caller keeps `job` up to date."""

    def __init__(self, endpoint: Endpoint, request: OpenStream, job: JobView, *, spreads: bool) -> None:
        """If `spreads` is set, a service's connections go to all of its healthy copies."""
        self.job = job
        self._endpoint = endpoint
        self._request = request
        self._spreads = spreads
        self._room = threading.Semaphore(_CONNECTIONS_MAX)
        self._lock = threading.Lock()
        self._open = Counter[int]()
        """This counts the connections that each task has, or is being offered."""
        self._chosen_at: dict[int, float] = {}
        self._avoided_until: dict[int, float] = {}
        self._last_complaint = ""

    def start(self, listener: socket.socket) -> None:
        threading.Thread(target=self._accept, args=(listener,), name="accepting", daemon=True).start()

    def finish(self) -> None:
        """Waits briefly for the open connections, which may still hold the last bytes that the job sent."""
        deadline = time.monotonic() + _LAST_BYTES_S
        while time.monotonic() < deadline and any(list(self._open.values())):
            time.sleep(_TRY_AGAIN_S)

    def _accept(self, listener: socket.socket) -> None:
        while self._room.acquire():
            try:
                connection, _ = listener.accept()
            except OSError:  # The client has given up already, or descriptors are short for now.
                self._room.release()
                time.sleep(_TRY_AGAIN_S)
            else:
                threading.Thread(
                    target=self._serve, args=(connection,), name="forwarding", daemon=True
                ).start()

    def _serve(self, connection: socket.socket) -> None:
        try:
            with connection, contextlib.suppress(StreamBroken, OSError):
                _check_account(connection)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                task, end = self._reach()
                self._last_complaint = ""
                try:
                    end.carry(connection)
                finally:
                    self._give_back(task)
        except HarvesterError as error:
            if str(error) != self._last_complaint:
                self._last_complaint = str(error)
                notice(f"a connection was closed: {error}")
        finally:
            self._room.release()

    def _reach(self) -> tuple[int, StreamEnd]:
        """Tries each task that runs, again and again, until one takes the connection."""
        patience = _Patience()
        pause_s = _TRY_AGAIN_S
        while True:
            refusal = None
            tried: set[int] = set()
            while (task := self._choose(but=tried)) is not None:
                tried.add(task)
                try:
                    return task, open_stream(self._endpoint, replace(self._request, task=task)).end
                except (RequestError, Unreachable, StreamBroken) as error:
                    self._give_back(task)
                    self._avoided_until[task] = time.monotonic() + _AVOIDED_S
                    if isinstance(error, RequestError) and error.cause not in _PASSING:
                        refusal = error
            if refusal is None:
                patience.note_wait()
            elif patience.has_run_out():
                raise refusal
            time.sleep(pause_s)
            pause_s = min(1.2 * pause_s, _TRY_AGAIN_S_MAX) if tried else _TRY_AGAIN_S

    def _choose(self, but: set[int]) -> int | None:
        """Takes the running task with the fewest connections. Those that tie take turns."""
        job = self.job
        if job.copies and self._spreads:
            running = {each.copy for each in job.copies if each.healthy}
        else:
            running = {self._request.task} if State.RUNNING in job.tasks else set()
        with self._lock:
            task = min(running - but, key=self._order_of, default=None)
            if task is not None:
                self._open[task] += 1
                self._chosen_at[task] = time.perf_counter()
            return task

    def _order_of(self, task: int) -> tuple[bool, int, float]:
        is_avoided = time.monotonic() < self._avoided_until.get(task, 0)
        return is_avoided, self._open[task], self._chosen_at.get(task, 0)

    def _give_back(self, task: int) -> None:
        with self._lock:
            self._open[task] -= 1


def _check_account(connection: socket.socket) -> None:
    """Keeps out the other users of a shared machine, who can all connect to its loopback."""
    if sys.platform == "linux":
        ends = connection.getpeername(), connection.getsockname()
        for each in tcp_table.read():
            if (each.local, each.remote) == ends and each.user not in (0, os.getuid()):
                raise HarvesterError(f"it came from another account of this machine (user {each.user})")
