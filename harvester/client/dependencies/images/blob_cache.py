"""Keeps the manifests and layers that the user has pulled or read from archives, named by their SHA-256."""

import contextlib
import hashlib
import os
import time
from collections.abc import Iterable
from pathlib import Path

from harvester.errors import HarvesterError
from harvester_checkpoint.store import disk

PIECE_BYTES = 1 << 20
_DOCUMENT_BYTES_MAX = 16 << 20
_KEPT_BYTES_MAX = 20 << 30
_ALWAYS_KEPT_S = 24 * 3600
"""Another submission may still be sending a blob that is this fresh."""
_NEVER_KEPT_S = 30 * 24 * 3600


class BlobCache:
    def __init__(self, folder: Path) -> None:
        self._blobs = folder / "blobs"
        self._uses = folder / "uses"
        """An empty file dates each blob's last use, since a blob that was touched would be hashed again."""
        self.listings = folder / "archives"
        """Each file here lists the blobs of one archive."""
        for each in (self._blobs, self._uses, self.listings):
            each.mkdir(parents=True, exist_ok=True)

    def path_of(self, digest: str) -> Path:
        return self._blobs / digest

    def has(self, digest: str) -> bool:
        """Says whether a blob is here, and if so keeps it for a while."""
        if is_here := self.path_of(digest).exists():
            (self._uses / digest).touch()
        return is_here

    def add(self, pieces: Iterable[bytes]) -> str:
        """Stores a blob, and returns its digest."""
        hashed = hashlib.sha256()
        scratch = disk.scratch_beside(self._blobs / "blob")
        try:
            with open(scratch, "wb") as file:
                for piece in pieces:
                    hashed.update(piece)
                    file.write(piece)
            digest = hashed.hexdigest()
            if not self.has(digest):
                disk.sync(scratch)
                (self._uses / digest).touch()
                scratch.replace(self.path_of(digest))
        finally:
            scratch.unlink(missing_ok=True)
        return digest

    def read_document(self, digest: str) -> bytes:
        if self.path_of(digest).stat().st_size > _DOCUMENT_BYTES_MAX:
            raise HarvesterError("its manifest or configuration is too large to be one")
        return self.path_of(digest).read_bytes()

    def trim(self) -> None:
        """Deletes what has been unused for a month, and the oldest blobs beyond the limit."""
        kept_bytes = 0
        ages_s = {path: self._age_s(path) for path in (*self._blobs.iterdir(), *self.listings.iterdir())}
        for path in sorted(ages_s, key=ages_s.__getitem__):
            with contextlib.suppress(OSError):  # Another submission may be trimming too.
                kept_bytes += path.stat().st_size
                if ages_s[path] > (_ALWAYS_KEPT_S if kept_bytes > _KEPT_BYTES_MAX else _NEVER_KEPT_S):
                    path.unlink()
                    (self._uses / path.name).unlink()

    def _age_s(self, path: Path) -> float:
        for dated in (self._uses / path.name, path):
            with contextlib.suppress(OSError):
                return time.time() - os.path.getmtime(dated)
        return 0
