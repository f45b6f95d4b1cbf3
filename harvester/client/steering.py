"""Sends the requests that steer a job, such as a hold or a move."""

import time
from typing import TypeVar

from harvester.errors import ErrorCode
from harvester.protocol.messages import Reply, Request
from harvester.protocol.retry import until_accepted
from harvester.protocol.rpc import RpcClient

_TOO_EARLY_S = 3.0

_Reply = TypeVar("_Reply", bound=Reply)


def ask_when_ready(channel: RpcClient, request: Request, reply: type[_Reply]) -> _Reply:
    """Sends a request, and repeats it briefly if the job has only just started and cannot be saved yet."""
    deadline = time.monotonic() + _TOO_EARLY_S
    return until_accepted(
        lambda: channel.call(request, reply),
        lambda refusal: refusal.cause is ErrorCode.TOO_EARLY and time.monotonic() < deadline,
        wait=lambda: time.sleep(0.1),
    )
