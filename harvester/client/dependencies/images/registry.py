"""Pulls an image by the OCI distribution protocol."""

import contextlib
import http.client
import ipaddress
import re
import ssl
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from urllib.error import HTTPError, URLError
from urllib.parse import urlencode, urlsplit

import msgspec
from msgspec import Struct

from harvester.client.dependencies.images import logins, manifests
from harvester.client.dependencies.images.blob_cache import PIECE_BYTES, BlobCache
from harvester.client.dependencies.images.manifests import Descriptor, FoundImage
from harvester.client.dependencies.images.names import Reference
from harvester.errors import HarvesterError
from harvester.formatting.text import clip
from harvester.host.terminal import progress_bar

_MANIFEST_TYPES = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)
_CERTIFICATE_FOLDERS = (
    *("/etc/docker/certs.d", "~/.docker/certs.d"),
    *("/etc/containers/certs.d", "~/.config/containers/certs.d"),
)
_CHALLENGE_FIELD = re.compile(r'(\w+)=(?:"([^"]*)"|([^\s,]+))')
_ANSWER_BYTES_MAX = 4 << 20
_REASON_LENGTH_MAX = 300
_TIMEOUT_S = 60
_TRIES = 3


class _Token(Struct):
    token: str = ""
    access_token: str = ""


class _Problem(Struct):
    message: str


class _Problems(Struct):
    errors: list[_Problem]


def is_on_this_machine(address: str) -> bool:
    host = urlsplit(address).hostname or ""
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def check_address(address: str, *, registry_is_local: bool) -> None:
    """Refuses plain HTTP, by which a login could be read or an image replaced, except within this machine."""
    scheme, host, *_ = urlsplit(address)
    if not (scheme == "https" or (scheme == "http" and registry_is_local and is_on_this_machine(address))):
        raise HarvesterError(f"its registry leads to {scheme}://{host}, which is not encrypted")


class _AddressCheck(urllib.request.BaseHandler):
    """Checks each request before it is sent, including those that follow a redirect."""

    def __init__(self, *, registry_is_local: bool) -> None:
        self._registry_is_local = registry_is_local

    def default_open(self, request: urllib.request.Request) -> None:
        check_address(request.full_url, registry_is_local=self._registry_is_local)


class Registry:
    """One repository of a registry. Its methods raise OSError or HTTPException if the connection fails."""

    def __init__(self, reference: Reference, cache: BlobCache) -> None:
        self._reference = reference
        self._cache = cache
        self._address = f"https://{reference.api_host}"
        self._is_local = is_on_this_machine(self._address)
        self._authorization = ""
        self._has_login = False
        self._opener = urllib.request.build_opener(
            _AddressCheck(registry_is_local=self._is_local),
            urllib.request.ProxyHandler({} if self._is_local else None),
            urllib.request.HTTPSHandler(context=_tls_context(reference.registry)),
        )

    def may_have(self, descriptor: Descriptor) -> bool:
        return True

    def resolve(self, version: str) -> str:
        """Puts the manifest that a tag or a digest names into the cache, and returns its digest."""
        expected = version.partition(":")[2]
        if expected and self._cache.has(expected):
            return expected
        with self._get(f"manifests/{version}") as response:
            digest = self._cache.add([response.read(_ANSWER_BYTES_MAX)])
        if expected not in ("", digest):
            raise HarvesterError(f"the manifest that its registry sent does not match {version}")
        return digest

    def fetch_manifest(self, descriptor: Descriptor) -> None:
        self.resolve(descriptor.digest)

    def fetch_blobs(self, descriptors: Sequence[Descriptor]) -> None:
        missing = {each.digest: each for each in descriptors if not self._cache.has(each.sha256)}.values()
        total = sum(each.size for each in missing)
        done = 0
        with progress_bar("pulling") as on_progress:
            for descriptor in missing:
                self._fetch_blob(descriptor, partial(_advance, on_progress, done, total))
                done += descriptor.size

    def _fetch_blob(self, descriptor: Descriptor, advance: Callable[[int], None]) -> None:
        for _ in range(_TRIES):
            with self._get(f"blobs/{descriptor.digest}") as response:
                if self._cache.add(_pieces_of(response, descriptor.size, advance)) == descriptor.sha256:
                    return
        raise HarvesterError(f"what its registry sends for {descriptor.digest} is cut short or damaged")

    def _get(self, path: str) -> http.client.HTTPResponse:
        try:
            try:
                return self._open(path)
            except HTTPError as error:
                if error.code != http.client.UNAUTHORIZED:
                    raise
                with error:  # This also renews a token that has expired during a long pull.
                    self._authorize(error.headers.get("WWW-Authenticate", ""))
            return self._open(path)
        except HTTPError as error:
            with error:
                raise HarvesterError(self._explain(error)) from None

    def _open(self, path: str) -> http.client.HTTPResponse:
        request = urllib.request.Request(f"{self._address}/v2/{self._reference.repository}/{path}")
        request.add_header("Accept", ", ".join(_MANIFEST_TYPES))
        try:
            return self._send(request, self._authorization)
        except URLError as error:
            if not (self._is_local and self._address.startswith("https:") and _lacks_tls(error)):
                raise
        self._address = f"http://{self._reference.api_host}"
        return self._open(path)

    def _send(self, request: urllib.request.Request, authorization: str) -> http.client.HTTPResponse:
        request.add_header("User-Agent", "harvester")
        if authorization:  # Blobs often lie on another host, which must not see this.
            request.add_unredirected_header("Authorization", authorization)
        response: http.client.HTTPResponse = self._opener.open(request, timeout=_TIMEOUT_S)
        return response

    def _authorize(self, challenge: str) -> None:
        login = logins.find(self._reference)
        self._has_login = login is not None
        fields = {name.lower(): quoted or bare for name, quoted, bare in _CHALLENGE_FIELD.findall(challenge)}
        if challenge.lower().startswith("bearer") and "realm" in fields:
            self._authorization = f"Bearer {self._ask_for_token(fields, login)}"
        elif login:
            self._authorization = login.header

    def _ask_for_token(self, challenge: dict[str, str], login: logins.RegistryLogin | None) -> str:
        realm = challenge["realm"]
        check_address(realm, registry_is_local=self._is_local)
        query = {"scope": f"repository:{self._reference.repository}:pull"}
        if "service" in challenge:
            query["service"] = challenge["service"]
        if login and login.user == logins.IDENTITY_TOKEN:
            query |= {"grant_type": "refresh_token", "refresh_token": login.secret, "client_id": "harvester"}
            response = self._send(urllib.request.Request(realm, urlencode(query).encode()), "")
        else:
            request = urllib.request.Request(f"{realm}{'&' if '?' in realm else '?'}{urlencode(query)}")
            response = self._send(request, login.header if login else "")
        with response, contextlib.suppress(ValueError):
            answer = msgspec.json.decode(response.read(_ANSWER_BYTES_MAX), type=_Token)
            if (token := answer.token or answer.access_token) and token.isascii() and token.isprintable():
                return token
        raise HarvesterError("its registry gave no token")

    def _explain(self, error: HTTPError) -> str:
        registry = self._reference.registry
        reason = f"{error.code} {error.reason}"
        with contextlib.suppress(ValueError):
            problems = msgspec.json.decode(error.read(_ANSWER_BYTES_MAX), type=_Problems).errors
            reason += f" ({clip('; '.join(each.message for each in problems), _REASON_LENGTH_MAX)})"
        if error.code in (http.client.UNAUTHORIZED, http.client.FORBIDDEN):
            login = "your login is refused" if self._has_login else "it is private"
            reason += f"; there is no such image, or {login}: try `docker login {registry}`"
        return f"{registry} answers {reason}"


def pull(reference: Reference, cache: BlobCache) -> FoundImage:
    registry = Registry(reference, cache)
    try:
        return manifests.follow(registry.resolve(reference.version), registry, cache)
    except (URLError, ConnectionError, TimeoutError, ssl.SSLError, http.client.HTTPException) as error:
        cause = error.reason if isinstance(error, URLError) else error
        raise HarvesterError(f"{reference.registry} cannot be reached: {cause}") from None


def _pieces_of(
    response: http.client.HTTPResponse, size: int, advance: Callable[[int], None]
) -> Iterator[bytes]:
    """Yields up to `size` bytes. If the connection breaks, the digest shows it."""
    done = 0
    with contextlib.suppress(OSError, http.client.HTTPException):
        while done < size and (piece := response.read(min(PIECE_BYTES, size - done))):
            done += len(piece)
            advance(done)
            yield piece


def _advance(on_progress: Callable[[int, int], None], earlier: int, total: int, done: int) -> None:
    on_progress(earlier + done, total)


def _lacks_tls(error: URLError) -> bool:
    is_untrusted = isinstance(error.reason, ssl.SSLCertVerificationError)
    return isinstance(error.reason, ssl.SSLError | ConnectionResetError) and not is_untrusted


def _tls_context(registry: str) -> ssl.SSLContext:
    """Trusts the system's authorities, and those that Docker or Podman trusts for this registry."""
    context = ssl.create_default_context()
    for folder in _CERTIFICATE_FOLDERS:
        with contextlib.suppress(OSError):  # Docker's may be closed to users.
            for certificate in Path(folder, registry).expanduser().glob("*.crt"):
                context.load_verify_locations(certificate)
    return context
