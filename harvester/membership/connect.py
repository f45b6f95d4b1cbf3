"""Connects a command to its coordinator, and decides how long it keeps trying."""

import math
from typing import TypeVar

from harvester.errors import HarvesterError, StandingBy, Unreachable
from harvester.host.terminal import notice
from harvester.membership.member import MemberFolder
from harvester.protocol.messages import Reply, Request
from harvester.protocol.rpc import RpcClient
from harvester.protocol.transport import Endpoint

_FIRST_CONTACT_S = 2.0
_OUTAGE_S = 60.0

_Reply = TypeVar("_Reply", bound=Reply)


def connect(endpoint: Endpoint, *, persistent: bool = False) -> RpcClient:
    """Returns a client that soon gives up on a coordinator that never answered, unlike one that did."""
    told_after_replies = 0
    has_met_standby = False

    def on_trouble(error: HarvesterError, lasted_s: float) -> None:
        nonlocal told_after_replies, has_met_standby
        has_met_standby = has_met_standby or isinstance(error, StandingBy)
        limit_s = math.inf if persistent else _OUTAGE_S
        is_absent = isinstance(error, Unreachable)
        has_answered = channel.replies > 0 or has_met_standby
        if lasted_s >= (_FIRST_CONTACT_S if is_absent and not has_answered else limit_s):
            raise error
        if is_absent and told_after_replies != channel.replies:
            told_after_replies = channel.replies
            notice(f"{error}; trying again, and running jobs go on meanwhile")

    channel = RpcClient(endpoint, on_trouble)
    return channel


def connect_home(*, persistent: bool = False) -> RpcClient:
    """Connects to the pool that this member has joined."""
    return connect(MemberFolder.for_commands().membership().endpoint, persistent=persistent)


def ask(request: Request, expected: type[_Reply]) -> _Reply:
    with connect_home() as channel:
        return channel.call(request, expected)
