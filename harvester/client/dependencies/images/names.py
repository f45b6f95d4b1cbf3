"""Reads the value of `--image`, which names an archive or an image in a registry."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from harvester.errors import HarvesterError

DEFAULT_REGISTRY = "docker.io"
_FILE_PREFIXES = ("oci-archive:", "docker-archive:")
_REGISTRY_PREFIX = "docker://"
_LOOKS_LIKE_A_FILE = re.compile(r"[./~\\].*|[A-Za-z]:[\\/].*|[^:@]*\.(tar|tgz|gz|xz|bz2|zst|oci|sif)")
_PATH_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_HOST = re.compile(r"(?:[A-Za-z0-9][A-Za-z0-9.-]*|\[[0-9a-fA-F:]+\])(?::[0-9]{1,5})?")
_IN_REGISTRY = re.compile(
    rf"(?P<repository>{_PATH_PART}(?:/{_PATH_PART})*)"
    r"(?::(?P<tag>\w[\w.-]{0,127}))?(?:@(?P<digest>sha256:[0-9a-f]{64}))?",
    re.ASCII,
)


class Reference(NamedTuple):
    registry: str
    repository: str
    version: str
    """This is a tag, or a digest with its prefix `sha256:`."""

    @property
    def api_host(self) -> str:
        return f"registry-1.{self.registry}" if self.registry == DEFAULT_REGISTRY else self.registry


def archive_named_by(name: str) -> Path | None:
    """Returns the archive or OCI layout that is meant, which may be missing, or None for a reference."""
    if name.startswith(_FILE_PREFIXES):
        return Path(name.partition(":")[2])
    if name.startswith(_REGISTRY_PREFIX):
        return None
    is_there = os.path.isfile(name) or os.path.isfile(os.path.join(name, "oci-layout"))
    return Path(os.path.expanduser(name)) if is_there or _LOOKS_LIKE_A_FILE.fullmatch(name) else None


def parse_reference(name: str) -> Reference:
    """Follows Docker's rules, by which the first part is a registry only if it looks like a host."""
    whole = name.removeprefix(_REGISTRY_PREFIX)
    first, _, rest = whole.partition("/")
    names_a_host = rest and ("." in first or ":" in first or first == "localhost")
    host, rest = (first, rest) if names_a_host else (DEFAULT_REGISTRY, whole)
    if not (_HOST.fullmatch(host) and (parts := _IN_REGISTRY.fullmatch(rest))):
        raise HarvesterError(
            "it is neither a file nor a reference such as HOST/NAME:TAG, whose name is in lower case"
        )
    registry = usual_name_of(host)
    repository = parts["repository"]
    if registry == DEFAULT_REGISTRY and "/" not in repository:
        repository = f"library/{repository}"
    return Reference(registry, repository, parts["digest"] or parts["tag"] or "latest")


def usual_name_of(host: str) -> str:
    """The default registry goes by three names."""
    host = host.lower()
    is_default = host in (f"index.{DEFAULT_REGISTRY}", f"registry-1.{DEFAULT_REGISTRY}")
    return DEFAULT_REGISTRY if is_default else host
