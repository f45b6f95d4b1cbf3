"""Stores a home's chunks, decides who may reach which, and deletes those that nothing needs.

Each user has a store of their own, so naming another user's hash finds nothing. Within it an agent reaches
only what its attempt was given or has sent. Every method may be called from any thread.
"""

import contextlib
import threading
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

from harvester.errors import ErrorCode, RequestError
from harvester.formatting.units import format_size
from harvester.host.log_file import UNFENCED, FileChanges
from harvester.model import AttemptKey
from harvester_checkpoint.store import manifest
from harvester_checkpoint.store.blobs import (
    CHUNK_BYTES,
    Blob,
    ImageChunk,
    ReadChunk,
    StoreError,
    digest_of,
    read_exactly,
)
from harvester_checkpoint.store.chunks import ChunkStore
from harvester_checkpoint.store.manifest import Manifest
from harvester_coordinator.storage.image_progress import ImageProgress
from harvester_coordinator.storage.write_behind import WriteBehind

_SWEEPS_A_PIN_LASTS = 2
_RUNNING_JOBS_QUOTAS = 2
_ARRIVALS_PER_REPLY = 64


class Scope(NamedTuple):
    """The chunks that one request may reach: all of a user's, or only one attempt's."""

    user: str
    attempt: AttemptKey | None = None
    manifests: tuple[Blob, ...] = ()
    """If an attempt is named, it may read what these manifests list."""


class QuotaExceeded(RequestError):
    """A write was refused. It would be allowed if `wanted_bytes` of the user's quota were free."""

    def __init__(self, message: str, user: str, wanted_bytes: int) -> None:
        super().__init__(message, ErrorCode.DISK)
        self.user = user
        self.wanted_bytes = wanted_bytes


@dataclass
class _Pin:
    """A pin keeps a sweep away from chunks that no record names yet."""

    chunks: set[bytes] = field(default_factory=set)
    idle_sweeps: int = 0
    unrecorded: int = 0
    """If the pin is for a manifest, this counts its commits that have not yet led to a record."""
    image: ImageProgress = field(default_factory=ImageProgress)
    """If the pin is for an attempt, this follows the upload of its memory."""


class ChunkRepository:
    def __init__(self, folder: Path, quota_bytes: int, changes: FileChanges = UNFENCED) -> None:
        folder.mkdir(exist_ok=True)
        self._folder = folder
        self._changes = changes
        self._quota_bytes = quota_bytes
        self._chunk_bytes: dict[str, int] = {}
        self._writes: Counter[str] = Counter()
        """This counts each user's writes that `_chunk_bytes` includes, and that are not on the disk yet."""
        self._output_bytes: Counter[str] = Counter()
        self._lock = threading.RLock()
        self._stores: dict[str, ChunkStore] = {}
        self._pins: dict[tuple[str, Hashable], _Pin] = {}
        self._keeping_pins: Counter[str] = Counter()
        """This counts each user's commits and merges that are under way."""
        self._is_sweeping = False
        self._write_behind = WriteBehind()
        self._reachable = lru_cache(maxsize=32)(self._read_reachable)
        for user in folder.iterdir():
            if user.name.isalnum():  # Anything else is the system's, such as lost+found.
                self._store(user.name).remove_scratch()

    def missing(self, scope: Scope, digests: list[bytes]) -> list[bytes]:
        allowed = self._allowed(scope, digests)
        store = self._store(scope.user)
        self._write_behind.wait_for(allowed)
        with self._lock:
            present = {digest for digest in allowed if digest in store}
            self._pin(scope.user, scope.attempt, present)
        return [digest for digest in digests if digest not in present]

    def put(self, scope: Scope, chunks: list[bytes], upload_bytes: int) -> None:
        """Stores chunks. An attempt's large ones are written afterwards, and `commit` waits for that."""
        size = sum(map(len, chunks))
        by_digest = {digest_of(data): data for data in chunks}
        with self._lock:
            self._pin(scope.user, scope.attempt, ())  # An upload that waits for room keeps what it has sent.
            self._require_room(scope, max(size, upload_bytes))
            self._chunk_bytes[scope.user] += size
            self._writes[scope.user] += 1
            self._pin(scope.user, scope.attempt, by_digest)
        if scope.attempt and size == CHUNK_BYTES:
            self._write_behind.submit(list(by_digest), partial(self._write, scope, by_digest))
        else:
            self._write(scope, by_digest)

    def announce(self, scope: Scope, chunks: list[ImageChunk]) -> None:
        with self._lock:
            self._pin(scope.user, scope.attempt, ()).image.announce(chunks)

    def arrivals(self, sender: Scope, seen: int) -> tuple[list[ImageChunk], int]:
        """Lists chunks that an attempt has announced and sent. See `ImageProgress.arrivals`."""
        with self._lock:
            return self._pin(sender.user, sender.attempt, ()).image.arrivals(seen, _ARRIVALS_PER_REPLY)

    def get_arrivals(self, sender: Scope, digests: list[bytes]) -> list[bytes]:
        """Returns chunks that `arrivals` has listed.

        They are not verified here. The reader verifies them, and asks `get` for any that are damaged.
        """
        with self._lock:
            if not self._pin(sender.user, sender.attempt, ()).image.stored.issuperset(digests):
                raise RequestError("that chunk is not part of this move", ErrorCode.DENIED)
        return _read_one_message(partial(self._store(sender.user).get_unverified, is_last_use=True), digests)

    def has_room(self, scope: Scope, size: int) -> bool:
        return size - self._allowance_bytes(scope) <= self.free_bytes(scope.user)

    def count_output(self, scope: Scope, size: int) -> None:
        """Counts output against the quota, although it is kept outside the chunk repository."""
        with self._lock:
            self._require_room(scope, size)
            self._output_bytes[scope.user] += size

    def uncount_output(self, scope: Scope, size: int) -> None:
        with self._lock:
            self._output_bytes[scope.user] -= size

    def recount_output(self, bytes_by_user: Counter[str]) -> None:
        with self._lock:
            self._output_bytes = bytes_by_user

    def free_bytes(self, user: str) -> int:
        """Returns what is left of a user's quota, which is negative once running jobs have passed it."""
        with self._lock:
            if user not in self._chunk_bytes:
                self._chunk_bytes[user] = self._store(user).size()
            return self._quota_bytes - self._chunk_bytes[user] - self._output_bytes[user]

    def bytes_freed(self, user: str, kept: Iterable[Blob], doomed: Sequence[Iterable[Blob]]) -> list[int]:
        """Returns what deleting each group of manifests in `doomed` frees, if they are deleted in order."""
        needed = self._chunks_of(user, kept)
        with self._lock:
            needed.update(*(pin.chunks for (owner, _), pin in self._pins.items() if owner == user))
        sizes = []
        for manifests in reversed(doomed):
            own = self._chunks_of(user, manifests) - needed
            sizes.append(self._store(user).size_of(own))
            needed |= own
        return sizes[::-1]

    def get(self, scope: Scope, digests: list[bytes]) -> list[bytes]:
        try:
            if self._allowed(scope, digests, strictly=True) != set(digests):
                raise RequestError("that chunk is not part of this attempt", ErrorCode.DENIED)
            return _read_one_message(self._store(scope.user).get, digests)
        except StoreError as error:
            raise RequestError(str(error), ErrorCode.DAMAGED) from error

    @contextlib.contextmanager
    def keeping_pins(self, user: str) -> Iterator[None]:
        """Keeps a user's pins from expiring. Each `harvester forget` starts a sweep, so many can come."""
        with self._lock:
            self._keeping_pins[user] += 1
        try:
            yield
        finally:
            with self._lock:
                self._keeping_pins[user] -= 1

    def commit(self, scope: Scope, *manifests: Blob) -> None:
        """Makes sure that each manifest is valid, and that all that it names is durably here."""
        committed: set[bytes] = set()
        with self.keeping_pins(scope.user):
            for blob in manifests:
                with self._lock:
                    self._pin(scope.user, blob, ()).unrecorded += 1
                self._require(scope, blob, set(blob.chunks))
                try:
                    committed |= (needed := self._reachable(scope.user, blob))
                except StoreError as error:
                    is_gone = not all(digest in self._store(scope.user) for digest in blob.chunks)
                    raise RequestError(
                        str(error), ErrorCode.INCOMPLETE if is_gone else ErrorCode.INVALID
                    ) from error
                self._require(scope, blob, needed)
            self._store(scope.user).sync()
            with self._lock:
                pin = self._pin(scope.user, scope.attempt, ())
                pin.chunks -= committed
                pin.image.clear()

    def read_manifest(self, user: str, blob: Blob) -> Manifest:
        return manifest.load(blob, self._store(user).get)

    def read_chunk(self, user: str, digest: bytes, length: int) -> bytes:
        return read_exactly(self._store(user).get, digest, length)

    def add_chunk(self, user: str, data: bytes) -> bytes:
        """Stores a chunk that the home has made, for a manifest that it is about to add."""
        digest = digest_of(data)
        self._pin(user, None, [digest])
        self._store(user).add({digest: data})
        return digest

    def add_manifest(self, user: str, listed: Manifest) -> Blob:
        """Stores a manifest that the home has made, over chunks that records name or `add_chunk` took.

        It counts as committed.
        """
        chunks: dict[bytes, bytes] = {}

        def keep(data: bytes) -> bytes:
            chunks[digest := digest_of(data)] = data
            return digest

        blob = manifest.dump(listed, keep)
        with self._lock:
            self._pin(user, blob, chunks).unrecorded += 1
        self._store(user).add(chunks)
        self._store(user).sync()
        return blob

    def note_recorded(self, user: str, blob: Blob) -> None:
        """Unpins a manifest that a record now names.

        A sweep that has already listed the records keeps the pin.
        """
        with self._lock:
            (pin := self._pin(user, blob, ())).unrecorded -= 1
            if pin.unrecorded <= 0 and not self._is_sweeping:
                del self._pins[user, blob]

    def begin_sweep(self) -> None:
        """Call this at the moment when the manifests for `sweep` are listed."""
        with self._lock:
            self._is_sweeping = True
            for (user, holder), pin in list(self._pins.items()):
                if not self._keeping_pins[user]:
                    pin.idle_sweeps += 1
                is_recorded = isinstance(holder, Blob) and pin.unrecorded <= 0
                if is_recorded or pin.idle_sweeps > _SWEEPS_A_PIN_LASTS:
                    del self._pins[user, holder]

    def end_sweep(self) -> None:
        self._is_sweeping = False

    def sweep(self, manifests: Mapping[str, Iterable[Blob]]) -> None:
        """Removes every chunk that these manifests, given by user, do not need."""
        with self._lock:
            stores = dict(self._stores)
        for user, store in stores.items():
            unneeded = set(store) - self._chunks_of(user, manifests.get(user, ()))
            self._remove_unpinned(user, list(unneeded))
            with self._lock:
                if not self._writes[user]:  # Counting the disk again would miss them.
                    self._chunk_bytes.pop(user, None)

    def _write(self, scope: Scope, chunks: dict[bytes, bytes]) -> None:
        try:
            self._store(scope.user).add(chunks)
            with self._lock:
                self._pin(scope.user, scope.attempt, ()).image.note_stored(chunks)
        finally:
            with self._lock:
                self._writes[scope.user] -= 1

    def _allowance_bytes(self, scope: Scope) -> int:
        """A running job may go past the quota, so that its work is not lost to it."""
        return self._quota_bytes * (_RUNNING_JOBS_QUOTAS - 1) if scope.attempt else 0

    def _require_room(self, scope: Scope, size: int) -> None:
        if not self.has_room(scope, size):
            free_bytes = self.free_bytes(scope.user)
            raise QuotaExceeded(
                f"{format_size(size)} more would pass your quota of "
                f"{format_size(self._quota_bytes)} at the coordinator, "
                f"with {format_size(self._quota_bytes - free_bytes)} in use; "
                "`harvester forget ID` frees a finished job's files",
                scope.user,
                size - self._allowance_bytes(scope),
            )

    def _chunks_of(self, user: str, manifests: Iterable[Blob]) -> set[bytes]:
        chunks: set[bytes] = set()
        for blob in set(manifests):
            with contextlib.suppress(StoreError):  # Nothing can be read through a damaged manifest.
                chunks |= self._read_reachable(user, blob)
        return chunks

    def _remove_unpinned(self, user: str, digests: list[bytes]) -> None:
        for start in range(0, len(digests), 256):
            with self._lock:
                batch = set(digests[start : start + 256])
                for (pinned_for, _), pin in self._pins.items():
                    if pinned_for == user:
                        batch -= pin.chunks
                if user in self._chunk_bytes:
                    self._chunk_bytes[user] -= self._stores[user].size_of(batch)
                for digest in batch:
                    self._stores[user].remove(digest)

    def _require(self, scope: Scope, blob: Blob, digests: set[bytes] | frozenset[bytes]) -> None:
        incomplete = RequestError("some of the upload is not at the coordinator", ErrorCode.INCOMPLETE)
        if len(self._allowed(scope, digests)) != len(digests):
            raise incomplete
        self._pin(scope.user, blob, digests)
        store = self._store(scope.user)
        self._write_behind.wait_for(digests)
        if not all(digest in store for digest in digests):
            raise incomplete

    def _allowed(self, scope: Scope, digests: Iterable[bytes], *, strictly: bool = False) -> set[bytes]:
        asked = set(digests)
        if scope.attempt is None:
            return asked
        with self._lock:
            forbidden = asked - self._pin(scope.user, scope.attempt, ()).chunks
        forbidden -= {digest for blob in scope.manifests for digest in blob.chunks}
        damage = None
        for blob in scope.manifests if forbidden else ():
            try:
                forbidden = forbidden - self._reachable(scope.user, blob)  # `-=` would go through it all.
            except StoreError as error:
                damage = error
        if forbidden and damage and strictly:
            raise damage
        return asked - forbidden

    def _pin(self, user: str, holder: Hashable, digests: Iterable[bytes]) -> _Pin:
        digests = list(digests)
        with self._lock:
            pin = self._pins.setdefault((user, holder), _Pin())
            pin.chunks.update(digests)
            pin.idle_sweeps = 0
            return pin

    def _read_reachable(self, user: str, blob: Blob) -> frozenset[bytes]:
        return frozenset((*blob.chunks, *self.read_manifest(user, blob).chunks()))

    def _store(self, user: str) -> ChunkStore:
        with self._lock:
            if user not in self._stores:
                self._stores[user] = ChunkStore(
                    self._folder / user, durable=True, unlink=self._changes.remove
                )
            return self._stores[user]


def _read_one_message(read: ReadChunk, digests: list[bytes]) -> list[bytes]:
    chunks = []
    size = 0
    for digest in digests:
        chunks.append(read(digest))
        if (size := size + len(chunks[-1])) > CHUNK_BYTES:
            raise RequestError("too much was asked for at once")
    return chunks
