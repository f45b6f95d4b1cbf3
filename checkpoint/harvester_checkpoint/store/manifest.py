"""Defines the manifest, which describes a folder at one instant, and checks that one is safe to use.

A decoded manifest holds only relative paths without `..`, each at most once, and each after the folder
that contains it. So no entry can lie beneath a link.
"""

from collections.abc import Iterator
from typing import Annotated

import msgspec
from msgspec import Meta, Struct, field

from harvester_checkpoint.control import PAGE_BYTES
from harvester_checkpoint.store.blobs import (
    PARTS_MAX,
    Blob,
    Digest,
    KeepChunk,
    ReadChunk,
    StoreError,
    join,
    split_bytes,
)

VERSION = 3
"""An earlier version lacks the later fields, and reads as if they had their defaults."""
MANIFEST_BYTES_MAX = 64 << 20

# Paths are bytes because file names need not be valid text.
PathBytes = Annotated[bytes, Meta(min_length=1, max_length=4096)]
Origin = Annotated[bytes, Meta(max_length=4096)]
Mode = Annotated[int, Meta(ge=0, le=0o777)]
"""A mode holds permission bits only. The set-id bits never travel, since a desktop could then plant them."""
Nanoseconds = Annotated[int, Meta(ge=0, le=2**63 - 1)]


class File(Struct, frozen=True, array_like=True, tag="f"):
    path: PathBytes
    blob: Blob
    mode: Mode | None = 0o644
    """The mode is None where it is not known, as on Windows."""
    mtime_ns: Nanoseconds = 0
    is_sparse: bool = False
    link_group: PathBytes | None = None
    """Hard links share this value, which is the first of their paths. See `inode_key`."""

    @property
    def inode_key(self) -> tuple[object, ...]:
        """Files of one tree have equal keys if they are hard links to each other."""
        return self.link_group or self.path, self.blob, self.mode, self.mtime_ns


class Folder(Struct, frozen=True, array_like=True, tag="d"):
    path: PathBytes
    mode: Mode | None = None
    mtime_ns: Nanoseconds | None = None


class Link(Struct, frozen=True, array_like=True, tag="l"):
    path: PathBytes
    target: PathBytes
    mtime_ns: Nanoseconds | None = None


Entry = File | Folder | Link


class Obsolete(Struct, frozen=True, array_like=True):
    """An earlier version of a path, which is known by a hash of its content, its date and its mode."""

    path: PathBytes
    fingerprint: Digest
    mtime_ns: Nanoseconds | None
    mode: Mode | None


class Inherited(Struct, frozen=True, array_like=True):
    """A file as the jobs that a job came after have left it. One that they have deleted is empty."""

    file: File
    is_rewritten: bool
    """One of those jobs has changed the file otherwise than by appending to it."""
    additions: tuple[tuple[str, Annotated[int, Meta(ge=0)]], ...] = ()
    """The file ends with these. Each pair is the task that appended, and the number of its bytes."""


class Redirections(Struct, frozen=True):
    """Patterns for the names of the files that a job's script writes with `>>`, and with `>`."""

    appended: list[str]
    overwritten: list[str]
    emptied_logs: frozenset[bytes] = frozenset()
    continued_logs: frozenset[bytes] = frozenset()
    """These two have the paths of the logs that the job may share among its tasks, or with other jobs."""


class Part(Struct, frozen=True, array_like=True):
    """One part of the image of a job's memory."""

    blob: Blob
    skew: Annotated[int, Meta(ge=0, lt=PAGE_BYTES)] = 0
    """The data starts at this offset in the file that it is mapped from."""
    origin: Origin = b""
    """The job says that the part is a copy of this file, which the next machine may have too."""


class _Versioned(Struct, frozen=True):
    version: int


class Manifest(Struct, frozen=True, rename={"attachments": "enclosures"}):
    """Lists a job's files, and any memory, by their chunks.

    Inputs, checkpoints and results are all manifests.
    """

    entries: tuple[Entry, ...] = ()
    stdin: Blob | None = None
    memory: Annotated[tuple[Part, ...], Meta(max_length=PARTS_MAX)] = field(default=(), name="image")
    packages: tuple[Entry, ...] = ()
    """These entries are a second folder, which holds Python packages that no index has."""
    version: int = VERSION
    attachments: dict[str, Blob] = {}
    """These blobs are read only when they are wanted. An array's rows are one."""
    obsolete: tuple[Obsolete, ...] = ()
    """The job, or one that it came after, changed or deleted these. A deletion has no entry at its path."""
    scratch: tuple[Entry, ...] = ()
    """A checkpoint has these entries too, which are the job's /tmp and /dev/shm in folders of their own."""
    root: Origin = b""
    """Inputs may name the submitter's folder, so that a later job finds these files by their full paths."""
    redirections: Redirections | None = None
    """Inputs have these if what the job appends to a file is to be joined with what others append."""
    inherited: tuple[Inherited, ...] = ()
    """A result lists these, so that a later job can tell who has appended what."""
    unjoined: tuple[PathBytes, ...] = ()
    """An array's result lacks some of what its tasks have appended to these files."""

    def blobs(self) -> Iterator[Blob]:
        yield from (
            entry.blob for entry in (*self.entries, *self.packages, *self.scratch) if isinstance(entry, File)
        )
        yield from [self.stdin] if self.stdin else ()
        yield from (part.blob for part in self.memory)
        yield from self.attachments.values()

    def chunks(self) -> dict[bytes, int]:
        """Returns the length of every chunk that this manifest needs, by digest."""
        return {digest: length for blob in self.blobs() for digest, _, length in blob.spans()}


def dump(manifest: Manifest, keep: KeepChunk) -> Blob:
    data = msgspec.msgpack.encode(manifest)
    _check_size(len(data))
    return split_bytes(data, keep)


def load(blob: Blob, read: ReadChunk) -> Manifest:
    _check_size(blob.size)
    data = b"".join(join(blob, read))
    try:
        version = msgspec.msgpack.decode(data, type=_Versioned).version
        if not 1 <= version <= VERSION:
            raise StoreError(f"the list of files has format {version}; upgrade Harvester to read it")
        manifest = msgspec.msgpack.decode(data, type=Manifest)
    except (ValueError, RecursionError) as error:
        raise StoreError(f"the list of files is malformed: {error}") from error
    _check_paths(manifest.entries)
    _check_paths(manifest.packages)
    _check_paths(manifest.scratch)
    for old in manifest.obsolete:
        if not all(map(_is_a_name, old.path.split(b"/"))):
            raise _unsafe(old.path)
    return manifest


def _check_size(size: int) -> None:
    if size > MANIFEST_BYTES_MAX:
        raise StoreError(f"too many files: their list is over {MANIFEST_BYTES_MAX >> 20} MiB")


def _check_paths(entries: tuple[Entry, ...]) -> None:
    folders = {b""}
    seen = set()
    for entry in entries:
        parent, _, name = entry.path.rpartition(b"/")
        if (
            entry.path.startswith(b"/")
            or not _is_a_name(name)
            or parent not in folders
            or entry.path in seen
            or (isinstance(entry, Link) and b"\0" in entry.target)
        ):
            raise _unsafe(entry.path)
        seen.add(entry.path)
        if isinstance(entry, Folder):
            folders.add(entry.path)


def _is_a_name(name: bytes) -> bool:
    return name not in (b"", b".", b"..") and b"\0" not in name


def _unsafe(path: bytes) -> StoreError:
    return StoreError(f"the list of files holds an unsafe path: {path[:200]!r}")
