"""Joins a stream that a home has offered, and connects it to its target."""

import contextlib
import socket
import sys
import threading
from functools import partial

from harvester.errors import ErrorCode, HarvesterError, RequestError
from harvester.model.streams import Exec, Files, Port, StreamTarget
from harvester.protocol.messages import Done, Failure, JoinStream, StreamOffer
from harvester.protocol.stream import SILENCE_S, StreamEnd
from harvester.protocol.transport import Endpoint
from harvester_agent.processes import priority
from harvester_agent.runner.attempt_runner import AttemptRunner
from harvester_agent.streams import files

STREAMS_MAX = 100
"""Each stream takes a thread and about six descriptors, and the agent must never run out of those."""
_REFUSALS_AT_ONCE_MAX = 8


class StreamServer:
    """Serves each stream once, on a thread of its own, however often it is offered."""

    def __init__(self) -> None:
        self._threads: dict[str, threading.Thread] = {}
        self._lock = threading.Lock()

    def take_up(self, offer: StreamOffer, home: Endpoint, runner: AttemptRunner | None) -> None:
        with self._lock:
            self._threads = {stream: each for stream, each in self._threads.items() if each.is_alive()}
            if offer.stream in self._threads or len(self._threads) >= STREAMS_MAX + _REFUSALS_AT_ONCE_MAX:
                return
            serve = partial(_serve, offer, home, runner, has_room=len(self._threads) < STREAMS_MAX)
            self._threads[offer.stream] = threading.Thread(target=serve, name="stream", daemon=True)
            self._threads[offer.stream].start()


SERVER = StreamServer()
"""The limits are those of the process, so it has one server."""


def _serve(offer: StreamOffer, home: Endpoint, runner: AttemptRunner | None, *, has_room: bool) -> None:
    priority.lower_this_thread()
    with contextlib.suppress(HarvesterError):
        end = StreamEnd(home)
        try:
            end.send(JoinStream(offer.stream))
            # An offer may be repeated, and only one connection is let in. So nothing happens before this.
            if not isinstance(end.receive(SILENCE_S), Done) or runner is None:
                raise RequestError("the job is not on that machine any more", ErrorCode.TOO_EARLY)
            if not has_room:
                raise RequestError(
                    f"the job's machine has {STREAMS_MAX} connections to jobs, which is the most; close some",
                    ErrorCode.BUSY,
                )
            local = _connect(offer.target, runner)
        except (HarvesterError, OSError) as error:
            cause = error.cause if isinstance(error, RequestError) else ErrorCode.INVALID
            end.close(Failure(cause, str(error)))
        else:
            # The kernel closes a killed job's connections as if it had sent all that it meant to.
            end.carry(local, lambda: isinstance(offer.target, Port) and runner.is_killed)


def _connect(target: StreamTarget, runner: AttemptRunner) -> socket.socket:
    """Returns a socket that leads to the target, or raises with the reason for the user."""
    match target:
        case Files():
            return files.connect(runner)
        case Exec():
            return _connect_to_command(target, runner)
        case Port(number):
            return runner.connect(number)


def _connect_to_command(target: Exec, runner: AttemptRunner) -> socket.socket:
    if runner.is_batch_worker:
        raise RequestError("exec cannot enter a worker that many calls share; run one of them as a job")
    if sys.platform == "linux":
        from harvester_agent.streams import exec

        return exec.connect(target, runner.tree, runner.is_over)
    raise RequestError("exec enters jobs only on Linux; `harvester ls` and `tail` work on any machine")
