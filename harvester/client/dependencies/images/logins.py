"""Finds the user's login for a registry, where `docker login` and `podman login` keep it."""

import base64
import json
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import msgspec
from msgspec import Struct

from harvester.client.dependencies.images.names import DEFAULT_REGISTRY, Reference, usual_name_of
from harvester.errors import HarvesterError
from harvester.host.terminal import notice

IDENTITY_TOKEN = "<token>"
"""With this as the user's name, the secret is a token that is exchanged for others."""
_HELPER_TIMEOUT_S = 120


class RegistryLogin(NamedTuple):
    user: str
    secret: str

    @property
    def header(self) -> str:
        return f"Basic {base64.b64encode(f'{self.user}:{self.secret}'.encode()).decode()}"


class _Entry(Struct):
    auth: bytes = b""
    """This is `USER:PASSWORD`, which the file holds in base 64."""
    username: str = ""
    password: str = ""
    identitytoken: str = ""

    @property
    def login(self) -> RegistryLogin | None:
        if self.identitytoken:
            return RegistryLogin(IDENTITY_TOKEN, self.identitytoken)
        user, _, password = self.auth.decode(errors="replace").partition(":")
        login = RegistryLogin(user or self.username, password or self.password)
        return login if login.secret else None


class _LoginFile(Struct, rename="camel"):
    auths: dict[str, _Entry] | None = None
    cred_helpers: dict[str, str] | None = None
    creds_store: str | None = None


def find(reference: Reference) -> RegistryLogin | None:
    registry = reference.registry
    whole = PurePosixPath(registry, reference.repository)
    places = [str(place) for place in (whole, *whole.parents[:-1])]  # Podman keeps logins for namespaces too.
    for file in map(_read, filter(os.path.isfile, _files())):
        helpers = {_place_of(key): name for key, name in (file.cred_helpers or {}).items()}
        helper = helpers.get(registry) or file.creds_store
        if helper and (login := _ask_helper(helper, registry)):
            return login
        entries = {_place_of(key): entry for key, entry in (file.auths or {}).items()}
        for place in places:
            if place in entries and (login := entries[place].login):
                return login
    return None


def _files() -> Iterator[Path]:
    if named := os.environ.get("REGISTRY_AUTH_FILE"):
        yield Path(named)
    yield Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker", "config.json")
    if runtime := os.environ.get("XDG_RUNTIME_DIR"):
        yield Path(runtime, "containers/auth.json")
    yield Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "containers/auth.json")


def _read(path: Path) -> _LoginFile:
    try:
        # Unlike msgspec, `json` knows the encodings in which Windows editors save.
        return msgspec.convert(json.loads(path.read_bytes().strip() or "{}"), _LoginFile)
    except (OSError, ValueError) as error:
        raise HarvesterError(f"the logins in {path} cannot be read: {error}") from None


def _place_of(key: str) -> str:
    """Docker's older keys are addresses, whose paths mean nothing."""
    _, is_an_address, rest = key.rpartition("://")
    host, slash, path = rest.partition("/")
    return usual_name_of(host) + ("" if is_an_address else slash + path.rstrip("/"))


def _ask_helper(name: str, registry: str) -> RegistryLogin | None:
    program = f"docker-credential-{name}"
    server = f"https://index.{registry}/v1/" if registry == DEFAULT_REGISTRY else registry
    try:
        result = subprocess.run(
            [program, "get"], input=server.encode(), capture_output=True, timeout=_HELPER_TIMEOUT_S
        )
        if result.returncode:
            return None
        answer = json.loads(result.stdout)
        return RegistryLogin(answer["Username"], answer["Secret"]) if answer["Secret"] else None
    except (OSError, ValueError, KeyError, subprocess.TimeoutExpired) as error:
        notice(f"{program} gave no login for {registry} ({type(error).__name__})")
        return None
