"""Lets all open pages share one answer, so that twenty of them cost the coordinator no more than one."""

import asyncio
import time
from typing import NamedTuple

from litestar.datastructures import Headers
from litestar.types import ASGIApp, HTTPDisconnectEvent, Message, Receive, Scope, Send

HEADER = "Harvester-Revision"
"""The page sends the pool's revision in this header. Any recent answer for that revision will then do."""
_FRESH_S = 0.3


class _Answer(NamedTuple):
    asked_at: float
    messages: "asyncio.Task[list[Message]]"

    @property
    def is_stale(self) -> bool:
        return self.messages.done() and time.monotonic() > self.asked_at + _FRESH_S


class SharedAnswers:
    """Answers equal GET requests together. A request without `HEADER` always gets an answer of its own.

    Every caller acts as the same member, so none can see more in this way.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._answers: dict[tuple[bytes, bytes, str], _Answer] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        revision = Headers.from_scope(scope).get(HEADER) if scope.get("method") == "GET" else None
        if revision is None:
            await self._app(scope, receive, send)
            return
        self._answers = {key: answer for key, answer in self._answers.items() if not answer.is_stale}
        key = scope["raw_path"], scope["query_string"], revision
        if key not in self._answers:
            self._answers[key] = _Answer(time.monotonic(), asyncio.create_task(self._record(scope)))
        for message in await asyncio.shield(self._answers[key].messages):
            await send(message.copy())

    async def _record(self, scope: Scope) -> list[Message]:
        messages: list[Message] = []
        is_complete = asyncio.Event()

        async def keep(message: Message) -> None:
            messages.append(message)
            if message["type"] == "http.response.body" and not message.get("more_body"):
                is_complete.set()

        async def hang_up_at_the_end() -> HTTPDisconnectEvent:
            """The first caller may hang up sooner, but the others still want the whole answer."""
            await is_complete.wait()
            return {"type": "http.disconnect"}

        await self._app(scope, hang_up_at_the_end, keep)
        return messages
