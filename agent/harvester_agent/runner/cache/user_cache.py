"""Gives one attempt the part of the agent's cache that belongs to its user."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path

from harvester.jobs import data_hints
from harvester.protocol.messages import Assignment
from harvester.protocol.transfer import Transfer
from harvester_agent.runner import chunk_packs
from harvester_agent.runner.cache.data_cache import DataCache
from harvester_agent.runner.cache.eviction import space_for
from harvester_agent.runner.cache.hints import Hint
from harvester_agent.runner.cache.spare_folders import SpareFolder
from harvester_agent.runner.chunk_packs import PackedChunkStore
from harvester_agent.runner.file_hash_cache import FileHashCache
from harvester_checkpoint.store.blobs import Blob, ReadChunk, StoreError, digest_of
from harvester_checkpoint.store.chunks import ChunkStore
from harvester_checkpoint.store.manifest import Entry, File
from harvester_checkpoint.store.trees import ScannedFile

_CHUNKS_CLAIMED_AT_ONCE = 128
"""A small job that shares a file with a large one waits for no more than this."""
_WORTH_CACHING_BYTES = 64 << 10
_WORTH_CACHING_CHUNKS = 64
"""Many small files are slow to fetch too, and each node of a DAG may be given the same ones."""
_WORTH_KEEPING_WHOLE_BYTES = 256 << 10

_Fetch = Callable[[Mapping[bytes, int]], Iterator[tuple[bytes, bytes]]]


class UserCache:
    """Serves one attempt from what its user's earlier attempts have left on this machine.

    A user is known by their own key together with their home's. So naming a hash finds nothing of another
    user's, and no home can speak for another's users. The cache only saves work: where it cannot be written,
    the attempt goes on without it.
    """

    def __init__(
        self, cache: DataCache, assignment: Assignment, home_key: bytes, check: Callable[[], None]
    ) -> None:
        """`check` waits while the guest is frozen, and raises if it is no longer wanted."""
        self._cache = cache
        self._assignment = assignment
        self._check = check
        self._user = digest_of(home_key + assignment.user_key.encode())[:16].hex()
        self._times_cleared = cache.times_cleared
        self._used: set[bytes] = set()
        self._pack_names: dict[bytes, bytes] = {}
        """This gives the pack of each chunk that the cache has in one."""
        self._keeps_whole_files = sys.platform == "linux"
        self._chunks = cache.users / self._user / "chunks"
        self.downloads = cache.users / self._user / "downloads"

    @property
    def may_grow(self) -> bool:
        return self._cache.times_cleared == self._times_cleared

    def download_packs(
        self, chunks: Mapping[bytes, int], store: PackedChunkStore, transfer: Transfer
    ) -> None:
        """Gives an attempt's store the small ones among these chunks in packs, if they are many."""

        def fetch(due: Mapping[bytes, int]) -> Iterator[tuple[bytes, bytes]]:
            return chunk_packs.fetch({name: packs[name] for name in due}, transfer)

        if packs := chunk_packs.group(chunks):
            self._fill(store, {name: sum(members.values()) for name, members in packs.items()}, fetch)
            store.note_packs(packs)
            self._pack_names |= chunk_packs.names_by_digest(packs)

    def download(self, chunks: Mapping[bytes, int], store: ChunkStore, transfer: Transfer) -> None:
        """Fills an attempt's store. A chunk that another attempt is fetching is waited for."""
        size_bytes = sum(chunks.values())
        if size_bytes < _WORTH_CACHING_BYTES and len(chunks) < _WORTH_CACHING_CHUNKS:
            transfer.download(chunks, store)
            return
        self._keeps_whole_files &= 2 * size_bytes <= self._cache.size_bytes
        others = {
            digest: size
            for digest, size in chunks.items()
            if not (digest in self._pack_names and digest in store)
        }
        self._fill(store, others, transfer.fetch)

    def lend(self, digests: Iterable[bytes], store: ChunkStore) -> list[bytes]:
        """Links cached chunks into an attempt's store, and returns those that the store still lacks."""
        missing = []
        for digest in digests:
            try:
                os.link(self._path(digest), store.path_of(digest))
                os.utime(store.path_of(digest))
            except OSError:
                if digest not in store:
                    missing.append(digest)
        return missing

    def keep(self, digests: Iterable[bytes], store: ChunkStore) -> None:
        """Links chunks of an attempt's store into the cache."""
        for digest in digests if self.may_grow else ():
            with contextlib.suppress(OSError):
                source, target = store.path_of(digest), self._path(digest)
                try:
                    os.link(source, target)
                except FileExistsError:
                    self.touch(digest)
                    continue
                except FileNotFoundError:
                    self._chunks.mkdir(parents=True, exist_ok=True)
                    os.link(source, target)
                self._cache.note_growth(space_for(os.path.getsize(target)))

    def touch(self, digest: bytes) -> bool:
        """Counts a chunk as just used. Returns whether the cache has it."""
        try:
            os.utime(self._path(digest))
        except FileNotFoundError:
            return False
        return True

    def forget(self, digest: bytes) -> None:
        """Drops a chunk that was found damaged, and any pack that holds it."""
        for name in {digest, self._pack_names.get(digest, digest)}:
            Path(self._path(name)).unlink(missing_ok=True)

    def has(self, digest: bytes) -> bool:
        return os.path.exists(self._path(digest))

    def read(self, digest: bytes) -> bytes:
        """Reads a chunk straight from the cache, which may have lost it."""
        self._check()
        return self._store.get(digest)

    def put(self, data: bytes) -> bytes:
        """Writes a chunk straight to the cache, and returns its digest."""
        digest = digest_of(data)
        try:
            self._store.get(digest)  # It drops a damaged one.
            self.touch(digest)
        except StoreError:
            self._chunks.mkdir(parents=True, exist_ok=True)
            self._store.add({digest: data})
            self._cache.note_growth(space_for(len(data)))
        return digest

    def admits(self, size_bytes: int) -> bool:
        """Makes room on the disk for that much more, and says whether the cache can take it."""
        if not self.may_grow or size_bytes > self._cache.capacity_bytes:
            return False
        self._cache.trim(size_bytes)
        return size_bytes <= self._cache.free_bytes(self._cache.folder)

    def free_bytes(self, folder: Path) -> int:
        return self._cache.free_bytes(folder)

    def announce_inputs(self) -> None:
        """Lets the home know that this machine now holds the job's inputs."""
        if sample := self._assignment.spec.data:
            user_key = self._assignment.user_key
            self._cache.hints.add(
                self._hint(data_hints.for_chunk(user_key, digest), digest) for digest in sample.chunks
            )

    def keep_checkpoint(self, store: ChunkStore) -> None:
        """Keeps all chunks of an attempt that has left, so that its task need not fetch them to come back."""
        chunks = {digest: store.size_of([digest]) for digest in store}
        if sample := data_hints.sample(chunks):
            self.keep(chunks, store)
            self._used.update(chunks)
            key = self._assignment.key
            self._cache.hints.add(
                [self._hint(data_hints.for_checkpoint(key.job, key.task), sample.chunks[0])]
            )

    def close(self) -> None:
        """Ends the attempt's use of the cache. Its store must have been deleted."""
        for digest in self._used:
            with contextlib.suppress(OSError):
                self.touch(digest)
        self._cache.note_release()

    def is_worth_keeping_whole(self, file: File) -> bool:
        return self._keeps_whole_files and file.blob.size >= _WORTH_KEEPING_WHOLE_BYTES and not file.is_sparse

    def place(self, read: ReadChunk, file: File, name: str, parent: int | None) -> bool:
        """Creates a file without copying it, if that can be done. It is a `trees.Place` once given `read`."""
        whole_files = self._cache.whole_files
        if not (self.is_worth_keeping_whole(file) and self.may_grow):
            return False
        with contextlib.suppress(FileNotFoundError):
            os.lstat(name, dir_fd=parent)
            return False  # A process may have it open, so it must be mended in place.
        try:
            if not whole_files.can_clone:
                return whole_files.move_out(self._user, file.blob, name, parent)
            added_bytes = whole_files.clone(self._user, file.blob, name, parent, read, self._check)
        except OSError:
            return False
        self._cache.note_growth(added_bytes)
        return True

    def take_back(self, found: ScannedFile, blob: Blob) -> None:
        """Takes a file out of a folder that no process uses any more. It must be known to hold this blob."""
        whole_files = self._cache.whole_files
        with contextlib.suppress(OSError):
            if self.may_grow and not whole_files.can_clone:
                self._cache.note_growth(whole_files.move_in(self._user, blob, found))

    def offer_folder(self, folder: Path, hashes: FileHashCache) -> contextlib.AbstractContextManager[None]:
        """Offers a folder that no process uses any more to this user's next attempt."""
        return self._cache.spare_folders.offer(SpareFolder(self._user, folder, hashes))

    def fill_from_spare(self, folder: Path, entries: Mapping[str, Entry]) -> dict[bytes, int]:
        """Moves in the files that an attempt has just left unchanged, and returns their inodes by path."""
        return self._cache.spare_folders.fill(self._user, folder, entries)

    @cached_property
    def _store(self) -> ChunkStore:
        return ChunkStore(self._chunks)

    def _fill(self, store: ChunkStore, sizes: Mapping[bytes, int], fetch: _Fetch) -> None:
        """Gives a store these chunks or packs, and fetches only those that the cache lacks."""
        missing = self.lend(sizes, store)
        self._cache.trim(sum(sizes.values()) + sum(sizes[name] for name in missing))
        for start in range(0, len(missing), _CHUNKS_CLAIMED_AT_ONCE):
            step = missing[start : start + _CHUNKS_CLAIMED_AT_ONCE]
            while step:
                with self._cache.claims_of(self._user).take(step, self._check) as ours:
                    for name, data in fetch({name: sizes[name] for name in self.lend(ours, store)}):
                        store.add({name: data})
                        self.keep([name], store)
                step = [name for name in step if name not in ours]
        self._used.update(sizes)

    def _hint(self, number: int, digest: bytes) -> Hint:
        path = self._path(self._pack_names.get(digest, digest))
        return Hint(self._assignment.key.home, number, os.path.relpath(path, self._cache.folder))

    def _path(self, digest: bytes) -> str:
        return f"{self._chunks}/{digest.hex()}"
