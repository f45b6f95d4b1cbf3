"""Reads the documents of an image: its index of platforms, its manifest and its configuration."""

import platform
import sys
from collections.abc import Sequence
from typing import Annotated, NamedTuple, Protocol, TypeVar

import msgspec
from msgspec import Meta, Struct

from harvester.client.dependencies.images.blob_cache import BlobCache
from harvester.errors import HarvesterError
from harvester.formatting.text import some_of

_MACHINES = {"amd64": "x86_64", "386": "x86_64", "arm64": "aarch64", "arm": "armv7l"}
"""These are the processors that run each architecture, where Linux and images name them differently."""
_NESTING_MAX = 8
_LAYER_TYPES = ("tar", "tar+gzip", "tar+zstd", "tar.gzip", "tar.zstd")

_Document = TypeVar("_Document")


class Platform(Struct):
    os: str = "linux"
    architecture: str = "amd64"
    variant: str | None = None

    def __str__(self) -> str:
        return "/".join(filter(None, (self.os, self.architecture, self.variant)))

    @property
    def of_machines(self) -> str:
        """Names the platform as agents do."""
        return f"{self.os}-{_MACHINES.get(self.architecture, self.architecture)}"


class Descriptor(Struct, rename="camel"):
    digest: Annotated[str, Meta(pattern=r"\Asha256:[0-9a-f]{64}\Z")]
    size: int = 0
    media_type: str = ""
    platform: Platform | None = None

    @property
    def sha256(self) -> str:
        return self.digest.removeprefix("sha256:")


class _IndexOrManifest(Struct, rename="camel"):
    schema_version: int = 2
    manifests: list[Descriptor] | None = None
    config: Descriptor | None = None
    layers: list[Descriptor] | None = None


class _Defaults(Struct, rename="pascal"):
    env: list[str] | None = None
    entrypoint: list[str] | None = None


class _RootFileSystem(Struct):
    diff_ids: list[str] | None = None
    """These are the digests of the layers without their compression."""


class Configuration(Platform):
    config: _Defaults | None = None
    rootfs: _RootFileSystem = msgspec.field(default_factory=_RootFileSystem)

    @property
    def variables(self) -> dict[str, str]:
        pairs = (each.partition("=") for each in (self.config and self.config.env) or ())
        return {name: value for name, equals, value in pairs if name and equals}

    @property
    def entrypoint(self) -> list[str]:
        return (self.config and self.config.entrypoint) or []


class FoundImage(NamedTuple):
    """An image for one platform, whose layers are all in the cache."""

    digest: str
    configuration: Configuration
    layers: list[str]


class BlobSource(Protocol):
    """A registry or an archive. Each method puts a blob into the cache, or raises."""

    def may_have(self, descriptor: Descriptor) -> bool: ...

    def fetch_manifest(self, descriptor: Descriptor) -> None: ...

    def fetch_blobs(self, descriptors: Sequence[Descriptor]) -> None: ...


def decode(data: bytes, kind: type[_Document]) -> _Document:
    try:
        return msgspec.json.decode(data, type=kind)
    except ValueError as error:
        raise HarvesterError(f"its manifest or configuration is malformed: {error}") from None


def read_configuration(digest: str, cache: BlobCache) -> Configuration:
    configuration = decode(cache.read_document(digest), Configuration)
    if configuration.os != "linux":
        raise HarvesterError(f"it is for {configuration}, and only images for Linux can run")
    return configuration


def follow(digest: str, source: BlobSource, cache: BlobCache) -> FoundImage:
    """Goes from an index or a manifest that is in the cache to one image, and fetches its layers."""
    for _ in range(_NESTING_MAX):
        document = decode(cache.read_document(digest), _IndexOrManifest)
        if document.manifests is None:
            return _fetch_image(digest, document, source, cache)
        chosen = choose([each for each in document.manifests if source.may_have(each)])
        source.fetch_manifest(chosen)
        digest = chosen.sha256
    raise HarvesterError("its indexes lead to no manifest")


def choose(offered: Sequence[Descriptor]) -> Descriptor:
    """Picks the image for the submitter's processor, or else for x86-64, or else the first for Linux.

    The processor of a Mac or a Windows PC says nothing of the pool's machines with Linux.
    """
    own = f"linux-{platform.machine()}" if sys.platform == "linux" else ""

    def rank(descriptor: Descriptor) -> tuple[bool, bool, bool, str]:
        made_for = descriptor.platform or Platform()
        is_foreign = made_for.of_machines not in (own, "linux-x86_64")
        # The lowest variant runs on the most processors.
        return is_foreign, made_for.of_machines != own, made_for.architecture == "386", made_for.variant or ""

    usable = [each for each in offered if (each.platform or Platform()).os == "linux"]
    if not usable:
        others = some_of([str(each.platform) for each in offered])
        raise HarvesterError(f"it holds no image for Linux{f', only for {others}' if offered else ''}")
    if len({each.digest for each in usable if each.platform is None}) > 1:
        raise HarvesterError("it holds several images; save just one of them")
    return min(usable, key=rank)


def _fetch_image(digest: str, manifest: _IndexOrManifest, source: BlobSource, cache: BlobCache) -> FoundImage:
    if manifest.schema_version < 2:
        raise HarvesterError("it is in Docker's first format, which Docker no longer reads; push it again")
    if not (manifest.config and manifest.layers):
        raise HarvesterError("it has no layers")
    for layer in manifest.layers:
        if layer.media_type and not layer.media_type.endswith(_LAYER_TYPES):
            raise HarvesterError(f"it has a layer of the type {layer.media_type}, which is no file system")
    source.fetch_blobs([manifest.config])
    configuration = read_configuration(manifest.config.sha256, cache)
    source.fetch_blobs(manifest.layers)
    return FoundImage(digest, configuration, [layer.sha256 for layer in manifest.layers])
