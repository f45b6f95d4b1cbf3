"""Opens addresses on package indexes with the logins, certificates and proxy that uv would use."""

import base64
import netrc
import ssl
import urllib.parse
import urllib.request
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any


class IndexAccess:
    """Several threads may use it at once. A login goes only to the host for which it was given."""

    def __init__(self, addresses: Iterable[str], variables: Mapping[str, str], timeout_s: float) -> None:
        """Takes the indexes' addresses, which may hold logins, and the variables that uv is run with."""
        self._variables = variables
        self._timeout_s = timeout_s
        self._logins: dict[tuple[str, str], bytes] = {}
        for parts in map(urllib.parse.urlsplit, addresses):
            if parts.username is not None:
                login = urllib.parse.unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
                self._logins.setdefault(_origin_of(parts), login)

    def open(self, url: str, headers: Mapping[str, str]) -> Any:
        parts = urllib.parse.urlsplit(url)
        scheme, host = _origin_of(parts)
        request = urllib.request.Request(
            parts._replace(netloc=host).geturl() if host else url,
            headers={**headers, "User-Agent": "harvester"},
        )
        if login := self._logins.get((scheme, host)) or self._netrc_login(parts.hostname):
            request.add_unredirected_header("Authorization", f"Basic {base64.b64encode(login).decode()}")
        is_insecure = {host, parts.hostname} & set(self._variables.get("UV_INSECURE_HOST", "").split())
        opener = self._insecure_opener if is_insecure else self._opener
        return opener.open(request, timeout=self._timeout_s)

    def _netrc_login(self, host: str | None) -> bytes | None:
        with suppress(OSError, netrc.NetrcParseError):
            if host and (entry := netrc.netrc(self._variables.get("NETRC")).authenticators(host)):
                return f"{entry[0]}:{entry[2]}".encode()
        return None

    @cached_property
    def _opener(self) -> urllib.request.OpenerDirector:
        context = ssl.create_default_context()
        if authorities := self._variables.get("SSL_CERT_FILE"):
            with suppress(FileNotFoundError):  # uv passes over a missing file too.
                context.load_verify_locations(authorities)
        return self._opener_with(context)

    @cached_property
    def _insecure_opener(self) -> urllib.request.OpenerDirector:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
        return self._opener_with(context)

    def _opener_with(self, context: ssl.SSLContext) -> urllib.request.OpenerDirector:
        if own_certificate := self._variables.get("SSL_CLIENT_CERT"):
            context.load_cert_chain(own_certificate)
        proxies = urllib.request.getproxies()
        for scheme in ("http", "https"):
            if proxy := self._variables.get(f"{scheme.upper()}_PROXY"):
                proxies[scheme] = proxy
        return urllib.request.build_opener(
            urllib.request.HTTPSHandler(context=context), urllib.request.ProxyHandler(proxies)
        )


def _origin_of(parts: urllib.parse.SplitResult) -> tuple[str, str]:
    return parts.scheme, parts.netloc.rpartition("@")[2]
