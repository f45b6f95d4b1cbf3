"""Turns the names of channels into addresses, and finds the logins for them, as the user's tools would."""

import os
import re
import urllib.parse
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from harvester.client.dependencies.conda.memo import Memo
from harvester.host.conda import condarc, without_credentials
from harvester.model import CONDA_FORGE, PUBLIC_CHANNELS

DEFAULTS = "defaults"
_ANACONDAS = ("main", "r")
"""These two hold the same packages as `defaults`, and lie beside all other channels."""
_TOKEN_FOLDERS = (
    ".continuum/anaconda-client/tokens",
    ".config/binstar",
    "Library/Application Support/binstar",
)


class Channels:
    def __init__(self, memo: Memo) -> None:
        self._memo = memo
        self._pixi_mirrors: Mapping[str, Sequence[str]] = {}
        self._seen: list[str] = []

    @cached_property
    def settings(self) -> condarc.Condarc:
        return condarc.read()

    @cached_property
    def public_server(self) -> str:
        """Returns the address under which a channel lies if no setting says otherwise."""
        return self._memo.get("public server", str, _public_server)

    def use_mirrors(self, mirrors: Mapping[str, Sequence[str]]) -> None:
        """Takes over pixi's mirrors, which are given by the addresses that they stand for."""
        self._pixi_mirrors = mirrors

    def addresses(self, channel: str, folder: Path) -> list[str]:
        """Returns the addresses of a channel, which a file in this folder gives by name, path or address."""
        channel = os.path.expandvars(channel.strip()).rstrip("/")
        if channel == DEFAULTS or channel in self.settings.custom_multichannels:
            members = self.settings.custom_multichannels.get(channel) or self.settings.default_channels
            parts = (each for each in members or _ANACONDAS if each != channel)
            return [address for each in parts for address in self.addresses(each, folder)]
        if re.match(r"[./~\\]|[A-Za-z]:[/\\]", channel):
            return [(folder / os.path.expanduser(channel)).resolve().as_uri()]
        if "://" not in channel:
            channel = self.settings.address_of(channel) or f"{self.public_server}/{channel}"
        self._seen.append(channel)
        return [self._mirrored(channel)]

    def public_name(self, address: str) -> str | None:
        """Returns the name of the public channel that lies at this address, or that it mirrors."""
        return self._public_places.get(without_credentials(address))

    @cached_property
    def _public_places(self) -> dict[str, str]:
        places = {}
        for name in PUBLIC_CHANNELS:
            original = f"{self.public_server}/{name}"
            mirrors = (self.settings.address_of(name), *self.settings.mirrored_channels.get(name, ()))
            for address in filter(None, (original, self._mirrored(original), *mirrors)):
                places[without_credentials(address).rstrip("/")] = name
        return places

    def for_download(self, url: str) -> str:
        """Returns where to fetch something from: at the user's mirror, and with the user's login.

        conda leaves logins out of the addresses that it records.
        """
        url = self._mirrored(os.path.expandvars(url))
        channel, _, rest = url.removeprefix(f"{self.public_server}/").partition("/")
        if channel in PUBLIC_CHANNELS and (mirror := self.settings.address_of(channel)):
            url = f"{mirror}/{rest}".rstrip("/")
        if without_credentials(url) != url:
            return url
        for address in sorted(self._with_logins, key=len, reverse=True):
            plain = without_credentials(address).rstrip("/")
            if f"{url}/".startswith(f"{plain}/"):
                return address.rstrip("/") + url.removeprefix(plain)
        return url

    def _mirrored(self, url: str) -> str:
        for original, mirrors in self._pixi_mirrors.items():
            if mirrors and f"{url}/".startswith(original.rstrip("/") + "/"):
                return mirrors[0].rstrip("/") + url.removeprefix(original.rstrip("/"))
        return url

    @property
    def _with_logins(self) -> list[str]:
        settings = self.settings
        lists: Iterable[Iterable[str]] = (
            (*self._seen, settings.channel_alias, *settings.channels, *settings.default_channels),
            settings.custom_channels.values(),
            *settings.custom_multichannels.values(),
            *settings.mirrored_channels.values(),
            self._stored_logins,
        )
        addresses = (os.path.expandvars(address).rstrip("/") + "/" for each in lists for address in each)
        return [address for address in addresses if without_credentials(address) != address]

    @cached_property
    def _stored_logins(self) -> list[str]:
        """Lists the servers that `anaconda login` or `mamba auth login` knows, each with its login.

        py-rattler finds those of `pixi auth login`, and those in `.netrc`, by itself.
        """
        return [*_anaconda_logins(), *_mamba_logins()]


def _anaconda_logins() -> Iterator[str]:
    for file in (file for folder in _TOKEN_FOLDERS for file in (Path.home() / folder).glob("*.token")):
        server = urllib.parse.unquote_plus(file.stem).replace("://api.", "://conda.").removesuffix("/api")
        yield f"{server}/t/{file.read_text().strip()}"


def _mamba_logins() -> Iterator[str]:
    import base64
    import json

    with suppress(OSError, ValueError, KeyError, AttributeError):
        stored = json.loads((Path.home() / ".mamba/auth/authentication.json").read_bytes())
        for place, login in stored.items():
            host, _, path = place.partition("/")
            for scheme in ("https", "http"):
                if login["type"] == "CondaToken":
                    yield f"{scheme}://{host}/t/{login['token']}/{path}"
                elif login["type"] == "BasicHTTPAuthentication":
                    parts = (login["user"], base64.b64decode(login["password"]).decode())
                    user, password = (urllib.parse.quote(part, safe="") for part in parts)
                    yield f"{scheme}://{user}:{password}@{place}"


def _public_server() -> str:
    from rattler import Channel

    return Channel(CONDA_FORGE).base_url.rstrip("/").rpartition("/")[0]
