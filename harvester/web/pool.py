"""Lends connections to the coordinator to the threads that answer HTTP requests."""

import queue
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from harvester.errors import HarvesterError, RequestError
from harvester.membership.member import MemberFolder
from harvester.protocol.messages import Reply, Request
from harvester.protocol.rpc import RpcClient

_PATIENCE_S = 1.0
"""A caller over HTTP can ask again, so it is soon told that the coordinator is away."""

_Reply = TypeVar("_Reply", bound=Reply)


class Pool:
    """The pool, as one member sees it. Any thread may use it."""

    def __init__(self, folder: MemberFolder) -> None:
        self.folder = folder
        self.member = folder.membership()
        self._idle: queue.LifoQueue[RpcClient] = queue.LifoQueue()

    @contextmanager
    def channel(self) -> Iterator[RpcClient]:
        """Yields a connection that no other thread is using. It is kept, since a handshake is costly."""
        try:
            channel = self._idle.get_nowait()
        except queue.Empty:
            channel = RpcClient(self.member.endpoint, _give_up_soon)
        try:
            yield channel
        except RequestError:
            raise
        except BaseException:
            channel.close()  # Replies may still be on their way. It connects again when it is next used.
            raise
        finally:
            self._idle.put(channel)

    def ask(self, request: Request, expected: type[_Reply]) -> _Reply:
        with self.channel() as channel:
            return channel.call(request, expected)


def _give_up_soon(error: HarvesterError, lasted_s: float) -> None:
    if lasted_s >= _PATIENCE_S:
        raise error
