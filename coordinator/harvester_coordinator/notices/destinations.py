"""Reads the URLs of `--notify`, and checks them against what the admin has allowed.

Apprise knows over a hundred schemes. Some act on the machine that sends, and many take parameters that name
another host or a local file. So only the schemes and parameters that are listed here are accepted, and
apprise is given a URL that has been put together again from the parts that were checked.
"""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple
from urllib.parse import parse_qsl, quote, urlencode

from msgspec import Struct

from harvester.errors import HarvesterError
from harvester.formatting.text import clip, some_of


class _Scheme(NamedTuple):
    port: int | None
    """This is the default port. It is None for a public service, whose URLs hold a token and no host."""
    parameters: tuple[str, ...] = ()
    is_chat: bool = False


_WEBHOOKS = ("http", "https")
_MAIL_SERVERS = ("mailto", "mailtos")
_SCHEMES = {
    **dict.fromkeys(("http", "json", "form"), _Scheme(80)),
    **dict.fromkeys(("https", "jsons", "forms"), _Scheme(443)),
    "mailto": _Scheme(25, ("from", "to")),
    "mailtos": _Scheme(587, ("from", "to")),
    "ntfy": _Scheme(80, ("priority", "token")),
    "ntfys": _Scheme(443, ("priority", "token")),
    "gotify": _Scheme(80, ("priority",)),
    "gotifys": _Scheme(443, ("priority",)),
    "mmost": _Scheme(80, ("channel",), is_chat=True),
    "mmosts": _Scheme(443, ("channel",), is_chat=True),
    **dict.fromkeys(("slack", "discord", "tgram"), _Scheme(None, is_chat=True)),
    "pover": _Scheme(None),
}

_DOMAIN = r"[a-z0-9](?:[a-z0-9.-]{0,251}[a-z0-9])?"
_PLAIN = r"\w.~%!$&'()*+,;=:-"
_FLAGS = re.ASCII | re.IGNORECASE
_SCHEME = re.compile(r"([a-z][a-z0-9]{0,15})://", _FLAGS)
_AT_A_HOST = re.compile(
    rf"(?:(?P<login>[{_PLAIN}]+)@)?(?P<host>{_DOMAIN}|\[[0-9a-f:]+\])(?::(?P<port>\d{{1,5}}))?"
    rf"(?P<path>/[/@{_PLAIN}]*)?(?:\?(?P<query>[/@?{_PLAIN}]*))?",
    _FLAGS,
)
_AT_A_SERVICE = re.compile(r"[\w/@#%:.-]+", _FLAGS)
_MAILBOX = re.compile(
    rf"mailto:(?://)?(?P<address>(?:\w[\w.+-]{{0,63}}|\*)@(?P<domain>{_DOMAIN}|\*))", _FLAGS
)


class Destination(Struct, frozen=True):
    """A place to which a notice may be sent."""

    origin: str
    """This is the entry of `notify-allow` that would allow it. It holds no secret, so it may be shown."""
    url: str
    """Apprise is given this."""
    webhook_path: str | None = None
    """For a plain webhook, this is the path and query exactly as they were typed."""
    is_chat: bool = False


class NoticePolicy:
    """The admin's settings `notify-allow`, `mail-server` and `alert`."""

    def __init__(
        self, allowed: Sequence[str] = (), mail_server: str | None = None, alert: Sequence[str] = ()
    ) -> None:
        self._allowed = {_read_allowed(entry, number) for number, entry in enumerate(allowed, 1)}
        self._mail_server = _read_mail_server(mail_server) if mail_server else None
        self.alert_destinations = [self._read_alert(url, number) for number, url in enumerate(alert, 1)]
        """The admin has named these, so they need not be in `notify-allow`."""

    def destination(self, url: str) -> Destination:
        """Returns where a URL leads, or raises `HarvesterError` with what to ask the admin for."""
        if mailbox := _MAILBOX.fullmatch(url):
            return self._mailbox(mailbox["address"], mailbox["domain"])
        destination = _read_url(url)
        if destination.origin not in self._allowed:
            raise self._not_allowed(destination.origin)
        return destination

    def _read_alert(self, url: str, number: int) -> Destination:
        try:
            if not (mailbox := _MAILBOX.fullmatch(url)):
                return _read_url(url)
            if "*" in mailbox["address"] or self._mail_server is None:
                raise HarvesterError("mail takes one address, as in mailto:it@lab.org, and a mail-server")
        except HarvesterError as error:
            raise HarvesterError(f"alert, entry {number}: {error}") from None
        return Destination(url, self._mail_to(mailbox["address"]))

    def _mail_to(self, address: str) -> str:
        return f"{self._mail_server}&{_query({'to': address})}"

    def _mailbox(self, address: str, domain: str) -> Destination:
        if "*" in address:
            raise HarvesterError("give one address, as in mailto:ada@lab.org")
        origin = f"mailto:*@{domain.lower()}"
        if self._mail_server is None:
            raise HarvesterError(
                "this pool has no mail server; ask its admin to set the coordinator's mail-server, "
                f"and to add {origin} to notify-allow"
            )
        if self._allowed.isdisjoint((origin, f"mailto:{address.lower()}", "mailto:*@*")):
            raise self._not_allowed(origin)
        return Destination(origin, self._mail_to(address))

    def _not_allowed(self, origin: str) -> HarvesterError:
        others = f" (it has {some_of(sorted(self._allowed))})" if self._allowed else ""
        return HarvesterError(
            f"this pool does not allow notices to {origin}; "
            f"ask its admin to add that to the coordinator's setting notify-allow{others}"
        )


def _read_url(url: str) -> Destination:
    name, scheme, rest = _split_scheme(url)
    if scheme.port is None:
        if not _AT_A_SERVICE.fullmatch(rest):
            raise HarvesterError(f"a URL of {name}:// takes its tokens and channels, and no parameters")
        return Destination(f"{name}://", f"{name}://{rest}", is_chat=scheme.is_chat)
    parts = _split_host(name, rest)
    origin = _origin(name, parts)
    login = f"{parts['login']}@" if parts["login"] else ""
    server = f"{login}{parts['host'].lower()}:{int(parts['port'] or scheme.port)}"
    if name in _WEBHOOKS:
        path = (parts["path"] or "/") + (f"?{parts['query']}" if parts["query"] else "")
        return Destination(origin, f"{'jsons' if name == 'https' else 'json'}://{server}", path)
    parameters = dict(parse_qsl(parts["query"] or "", keep_blank_values=True))
    if not parameters.keys() <= set(scheme.parameters):
        allowed = (
            f"only the parameters {' and '.join(scheme.parameters)}" if scheme.parameters else "no parameters"
        )
        raise HarvesterError(f"a URL of {name}:// takes {allowed} here")
    # Without these, apprise may guess at a public service, and call that instead of the host.
    if name in _MAIL_SERVERS:
        parameters["smtp"] = parts["host"]
    elif name.startswith("ntfy"):
        parameters["mode"] = "private"
    rebuilt = f"{name}://{server}{parts['path'] or ''}" + (f"?{_query(parameters)}" if parameters else "")
    return Destination(origin, rebuilt, is_chat=scheme.is_chat)


def _read_allowed(entry: str, number: int) -> str:
    """Returns an entry of `notify-allow` in the form that a destination's origin has."""
    if mailbox := _MAILBOX.fullmatch(entry):
        return f"mailto:{mailbox['address'].lower()}"
    try:
        name, scheme, rest = _split_scheme(entry)
        if scheme.port is None and not rest:
            return f"{name}://"
        parts = _split_host(name, rest)
        if scheme.port is None or parts["login"] or parts["query"] or parts["path"] not in (None, "/"):
            raise HarvesterError(
                "an entry has only a scheme, a host and a port, or a service such as slack://"
            )
    except HarvesterError as error:
        raise HarvesterError(
            f"notify-allow, entry {number}: {error}; "
            "entries read like https://hooks.lab.org or mailto:*@lab.org"
        ) from None
    return _origin(name, parts)


def _read_mail_server(url: str) -> str:
    """Returns the mail server's URL as apprise takes it, ready for a recipient to be added."""
    found = _SCHEME.match(url)
    parts = _AT_A_HOST.fullmatch(url[found.end() :]) if found and found[1] in _MAIL_SERVERS else None
    parameters = dict(parse_qsl(parts["query"] or "")) if parts else {}
    if parts is None or "@" not in parameters.get("from", "") or "to" in parameters:
        raise HarvesterError(
            "mail-server: write it like mailtos://USER:PASSWORD@smtp.lab.org:587?from=harvester@lab.org, "
            "with %40 for an @ in the user or the password"
        )
    return f"{url.partition('?')[0]}?{_query({'smtp': parts['host']} | parameters)}"


def _split_scheme(url: str) -> tuple[str, _Scheme, str]:
    if not (found := _SCHEME.match(url)):
        raise HarvesterError("that is not a URL such as mailto:ada@lab.org or https://HOST/PATH")
    name = found[1].lower()
    if name not in _SCHEMES:
        raise HarvesterError(
            f"notices cannot go to {clip(name, 20)}://; choose from {', '.join(sorted(_SCHEMES))}"
        )
    return name, _SCHEMES[name], url[found.end() :]


def _split_host(name: str, rest: str) -> re.Match[str]:
    parts = _AT_A_HOST.fullmatch(rest)
    if parts is None or not 0 < int(parts["port"] or 1) < 1 << 16:
        raise HarvesterError(
            f"the URL does not read like {name}://[USER:PASSWORD@]HOST[:PORT]/PATH; "
            "write unusual characters with % signs, such as %40 for @"
        )
    return parts


def _origin(name: str, parts: re.Match[str]) -> str:
    port = int(parts["port"] or 0)
    return f"{name}://{parts['host'].lower()}" + ("" if port in (0, _SCHEMES[name].port) else f":{port}")


def _query(parameters: Mapping[str, str]) -> str:
    return urlencode(parameters, quote_via=quote)
