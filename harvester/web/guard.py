"""Checks each request's host, origin and token, and adds the headers that confine each answer.

The token is never put in a cookie. Browsers share cookies between the ports of a host, and `harvester
forward` serves jobs' own pages from other ports of localhost.
"""

import hmac
from collections.abc import Collection
from http import HTTPStatus
from urllib.parse import parse_qs

import msgspec
from litestar.datastructures import Headers, MutableScopeHeaders
from litestar.response.base import ASGIResponse
from litestar.types import ASGIApp, Message, Receive, Scope, Send

from harvester.errors import HarvesterError
from harvester.protocol.address import Address
from harvester.web.problems import Problem

STATIC = "/static"
"""The page's scripts and styles are under this path. They hold no data, so they need no token."""

_PAGE_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_DATA_POLICY = "default-src 'none'; frame-ancestors 'none'; sandbox"
_CONFINING_HEADERS = {
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}
_CHALLENGE = {"WWW-Authenticate": 'Bearer realm="Harvester"'}


class Guard:
    """Stands in front of the whole application, so that no route can be added without its checks."""

    def __init__(self, app: ASGIApp, token: str, hostnames: Collection[str], page: bytes) -> None:
        self._app = app
        self._token = token.encode()
        self._hostnames = hostnames
        self._page = page

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if "path" not in scope:  # The server is starting or stopping.
            await self._app(scope, receive, send)
            return
        policy = _PAGE_POLICY if scope["path"] == "/" else _DATA_POLICY

        async def send_confined(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableScopeHeaders.from_message(message)
                headers.update({**_CONFINING_HEADERS, "Content-Security-Policy": policy})
            await send(message)

        await (self._refusal(scope) or self._app)(scope, receive, send_confined)

    def _refusal(self, scope: Scope) -> ASGIApp | None:
        headers = Headers.from_scope(scope)
        host = headers.get("host", "").lower()
        if _name_in(host) not in self._hostnames:
            # Another site may have pointed a name of its own at this address.
            return _refuse(
                HTTPStatus.FORBIDDEN, "this server does not answer to that name; see its --hostname"
            )
        own_origin = f"{scope['scheme']}://{host}"
        if headers.get("origin", own_origin).lower() != own_origin:
            return _refuse(HTTPStatus.FORBIDDEN, "a page from another origin may not call this server")
        if _is_static(scope["path"]) or hmac.compare_digest(_token_of(scope, headers), self._token):
            return None
        if scope["path"] == "/":
            # The page is only a frame. It uses the token that the browser has kept, or else asks for one.
            return ASGIResponse(
                body=self._page,
                status_code=HTTPStatus.UNAUTHORIZED,
                headers=_CHALLENGE,
                media_type="text/html",
            )
        advice = "send `Authorization: Bearer TOKEN`, with the token that `harvester web` printed"
        return _refuse(HTTPStatus.UNAUTHORIZED, f"the token is missing or wrong; {advice}", _CHALLENGE)


def _name_in(host: str) -> str | None:
    """Drops the port, which an SSH tunnel may have changed."""
    try:
        return Address.parse(host).host
    except HarvesterError:
        return None


def _is_static(path: str) -> bool:
    return path.startswith(f"{STATIC}/") and ".." not in path


def _token_of(scope: Scope, headers: Headers) -> bytes:
    """Only the page takes the token in its address, so that no other link can carry it."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return token.strip().encode()
    query = parse_qs(scope["query_string"].decode("latin-1") if scope["path"] == "/" else "")
    return query.get("token", [""])[0].encode()


def _refuse(status: HTTPStatus, reason: str, headers: dict[str, str] | None = None) -> ASGIApp:
    body = msgspec.json.encode(Problem(reason))
    return ASGIResponse(body=body, status_code=status, headers=headers, media_type="application/json")
