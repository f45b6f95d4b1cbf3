"""Reads an image from an OCI layout, as a folder or an archive, or from what `docker save` wrote."""

import contextlib
import posixpath
import tarfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import IO

import msgspec
from msgspec import Struct

from harvester.client.dependencies.images import manifests
from harvester.client.dependencies.images.blob_cache import PIECE_BYTES, BlobCache
from harvester.client.dependencies.images.manifests import Descriptor, FoundImage
from harvester.errors import HarvesterError
from harvester.host.terminal import progress_bar
from harvester.sandbox.layers import compression
from harvester_checkpoint.store import disk
from harvester_checkpoint.store.blobs import digest_of
from harvester_checkpoint.store.trees import ScannedFile

_INDEX = "index.json"
_DOCKERS_MANIFEST = "manifest.json"
_SETTLED_S = 2
"""An archive this fresh could change again within one tick of a coarse clock, and look the same."""
_HOW_TO_MAKE_ONE = "make one with `docker save -o FILE IMAGE`"

_Listing = dict[str, str]
"""This maps the name of each file in an archive to its digest."""


class _SavedImage(Struct, rename="pascal"):
    config: str
    layers: list[str]


class _Layout:
    """Supplies blobs from a folder, or from an archive whose files are all in the cache already."""

    def __init__(self, cache: BlobCache, folder: Path | None, listing: _Listing) -> None:
        self._cache = cache
        self._folder = folder
        self._listing = listing

    def may_have(self, descriptor: Descriptor) -> bool:
        """`docker save` lists all of an image's platforms, and includes only those that were pulled."""
        name = _name_of(descriptor)
        return (self._folder / name).is_file() if self._folder else name in self._listing

    def fetch_manifest(self, descriptor: Descriptor) -> None:
        self.fetch_blobs([descriptor])

    def fetch_blobs(self, descriptors: Sequence[Descriptor]) -> None:
        for descriptor in descriptors:
            name = _name_of(descriptor)
            if not self.may_have(descriptor):
                raise HarvesterError(f"it lacks {name}")
            if self._digest_of(name, descriptor.sha256) != descriptor.sha256:
                raise HarvesterError(f"it is damaged: {name} does not match its digest")

    def _digest_of(self, name: str, expected: str) -> str:
        if self._folder is None:
            return self._listing[name]
        if self._cache.has(expected):
            return expected
        with open(self._folder / name, "rb") as file:
            return self._cache.add(_pieces_of(file))


def read(path: Path, cache: BlobCache) -> FoundImage:
    if (path / _INDEX).is_file():
        return manifests.follow(cache.add([(path / _INDEX).read_bytes()]), _Layout(cache, path, {}), cache)
    if not path.is_file():
        raise HarvesterError("this folder is no OCI layout" if path.is_dir() else "there is no such file")
    if path.suffix == ".sif":
        raise HarvesterError("Apptainer's files cannot run; name the image that it was built from")
    listing = _list_once(path, cache)
    if _INDEX in listing:
        return manifests.follow(listing[_INDEX], _Layout(cache, None, listing), cache)
    if _DOCKERS_MANIFEST in listing:
        return _read_saved(listing, cache)
    raise HarvesterError(f"it is not an image, since it holds no manifest; {_HOW_TO_MAKE_ONE}")


def _read_saved(listing: _Listing, cache: BlobCache) -> FoundImage:
    """Reads the format that Docker wrote before its version 25, and that Podman still writes."""
    saved = manifests.decode(cache.read_document(listing[_DOCKERS_MANIFEST]), list[_SavedImage])
    if len(saved) != 1:
        raise HarvesterError(f"it holds {len(saved)} images; save just one")
    names = [posixpath.normpath(name) for name in (saved[0].config, *saved[0].layers)]
    if missing := [name for name in names if name not in listing]:
        raise HarvesterError(f"it lacks {missing[0]}")
    digest, *layers = (listing[name] for name in names)
    configuration = manifests.read_configuration(digest, cache)
    for name, layer, expected in zip(names[1:], layers, configuration.rootfs.diff_ids or (), strict=False):
        with open(cache.path_of(layer), "rb") as file:
            # A compressed layer has a checksum of its own.
            if compression.decompress(file) is file and expected != f"sha256:{layer}":
                raise HarvesterError(f"it is damaged: {name} does not match its digest")
    return FoundImage(digest, configuration, layers)


def _list_once(path: Path, cache: BlobCache) -> _Listing:
    """Reads an archive into the cache, unless that has been done since it last changed."""
    found = ScannedFile(path.name, str(path), path.stat())
    remembered = cache.listings / digest_of(repr(found.stamp).encode())[:16].hex()
    with contextlib.suppress(OSError, ValueError):
        listing = msgspec.json.decode(remembered.read_bytes(), type=_Listing)
        if all(map(cache.has, listing.values())):
            return listing
    is_settled = found.status.st_ctime < time.time() - _SETTLED_S
    with open(path, "rb") as file, progress_bar("reading the image") as on_progress:
        try:
            listing = _store_files(file, cache, lambda: on_progress(file.tell(), found.status.st_size))
        except (tarfile.TarError, *compression.ERRORS) as error:
            raise HarvesterError(f"it is damaged, or no tar archive ({error}); {_HOW_TO_MAKE_ONE}") from None
    if is_settled:
        disk.write_atomically(remembered, msgspec.json.encode(listing), durable=False)
    return listing


def _store_files(file: IO[bytes], cache: BlobCache, advance: Callable[[], None]) -> _Listing:
    if file.read(2) == b"\xff\xfe":
        raise HarvesterError(f"PowerShell's `>` has turned it into text; {_HOW_TO_MAKE_ONE}")
    file.seek(0)
    listing = {}
    links = {}
    with tarfile.open(fileobj=compression.decompress(file), mode="r|", bufsize=PIECE_BYTES) as archive:
        for member in archive:
            name = posixpath.normpath(member.name)
            if member.issym() or member.islnk():  # A layer that occurs twice is stored once.
                start = posixpath.dirname(name) if member.issym() else ""
                links[name] = posixpath.normpath(posixpath.join(start, member.linkname))
            elif _may_belong_to_an_image(name) and (content := archive.extractfile(member)):
                listing[name] = cache.add(_pieces_of(content, advance))
    return listing | {name: listing[target] for name, target in links.items() if target in listing}


def _may_belong_to_an_image(name: str) -> bool:
    """An archive of some other kind may hold a whole system, which should not fill the cache."""
    is_shallow = name.count("/") <= 1
    return name.startswith("blobs/") or (is_shallow and (".tar" in name or "/" not in name))


def _pieces_of(file: IO[bytes], advance: Callable[[], None] = lambda: None) -> Iterator[bytes]:
    for piece in iter(partial(file.read, PIECE_BYTES), b""):
        advance()
        yield piece


def _name_of(descriptor: Descriptor) -> str:
    return f"blobs/sha256/{descriptor.sha256}"
