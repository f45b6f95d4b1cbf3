"""Joins a stream that a home has offered, and connects it to its target."""

import contextlib
import socket

from harvester.errors import ErrorCode, HarvesterError, RequestError
from harvester.model.streams import StreamTarget
from harvester.protocol.messages import Done, Failure, JoinStream, StreamOffer
from harvester.protocol.stream import SILENCE_S, StreamEnd
from harvester.protocol.transport import Endpoint
from harvester_agent.processes import priority
from harvester_agent.runner.attempt_runner import AttemptRunner


def serve(offer: StreamOffer, home: Endpoint, runner: AttemptRunner | None) -> None:
    """Serves one stream to its end, on the calling thread."""
    priority.lower_this_thread()
    with contextlib.suppress(HarvesterError):
        end = StreamEnd(home)
        try:
            end.send(JoinStream(offer.stream))
            # An offer may be repeated, and only one connection is let in. So nothing happens before this.
            if not isinstance(end.receive(SILENCE_S), Done) or runner is None:
                raise RequestError("the job is not on that machine any more", ErrorCode.TOO_EARLY)
            local = _connect(offer.target, runner)
        except (HarvesterError, OSError) as error:
            cause = error.cause if isinstance(error, RequestError) else ErrorCode.INVALID
            end.close(Failure(cause, str(error)))
        else:
            end.carry(local)


def _connect(target: StreamTarget, runner: AttemptRunner) -> socket.socket:
    """Returns a socket that leads to the target, or raises with the reason for the user."""
    raise NotImplementedError
