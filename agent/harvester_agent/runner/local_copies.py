"""Takes chunks of a checkpoint from this machine's files, so that a job's libraries need not be fetched."""

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from harvester_agent.isolation.sandbox import Mount
from harvester_checkpoint.store.blobs import digest_of
from harvester_checkpoint.store.manifest import Part


def find(
    parts: Iterable[Part], wanted: dict[bytes, int], mounts: Sequence[Mount]
) -> Iterator[tuple[bytes, bytes]]:
    """Yields the wanted chunks that are here, and takes them off the list.

    The guest has named the files, so only those are read that anyone may read, and that lie in `mounts`.
    """
    for part in parts:
        with contextlib.suppress(OSError, ValueError):
            if not wanted.keys().isdisjoint(part.blob.chunks) and (path := _locate(part, mounts)):
                yield from _read(path, part, wanted)


def _locate(part: Part, mounts: Sequence[Mount]) -> Path | None:
    origin = Path(os.fsdecode(part.origin))
    for mount in mounts:
        if origin.is_relative_to(mount.target):
            path = (mount.source / origin.relative_to(mount.target)).resolve()
            status = path.stat()
            is_public = stat.S_ISREG(status.st_mode) and status.st_mode & stat.S_IROTH
            if is_public and status.st_size == part.blob.size and path.is_relative_to(mount.source.resolve()):
                return path
    return None


def _read(path: Path, part: Part, wanted: dict[bytes, int]) -> Iterator[tuple[bytes, bytes]]:
    with open(path, "rb") as file:
        for digest, _, length in part.blob.spans():
            data = file.read(length)
            if digest in wanted and digest_of(data) == digest:
                del wanted[digest]
                yield digest, data
