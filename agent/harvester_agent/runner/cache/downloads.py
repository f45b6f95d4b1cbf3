"""Gives a job what its user's earlier jobs downloaded on this machine, and keeps what it downloads itself.

Each job has files of its own, so jobs that run at once or are killed cannot spoil each other's, and a
checkpoint holds them like any other file. The cache keeps a download as a manifest and its chunks.
"""

import contextlib
import os
import posixpath
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import msgspec

from harvester.jobs import changes
from harvester.model import AttemptEnd, EndReason
from harvester.protocol.messages import Assignment
from harvester_agent.runner.cache import download_folders
from harvester_agent.runner.cache.user_cache import UserCache
from harvester_agent.runner.file_hash_cache import FileHashCache
from harvester_agent.runner.workspace import Workspace
from harvester_checkpoint.store import disk, manifest, trees
from harvester_checkpoint.store.blobs import Blob, StoreError, digest_of
from harvester_checkpoint.store.manifest import Entry, File, Folder, Link, Manifest
from harvester_checkpoint.store.trees import ScannedFile

_BYTES_FOR_ANY_JOB = 256 << 20
"""A job that shows no sign of needing downloads gets only this much, since its checkpoints carry them."""
_SHARE_OF_LIMITS = 0.25
"""Downloads that a job did not ask for may take this share of its limit on disk, and of its user's quota."""
_OFFLINE_VARIABLES = ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "TRANSFORMERS_OFFLINE")
_ENTRIES_MAX = 5000
_TRIES_MAX = 3
_LOWEST_CODE_OF_A_SIGNAL = 128


def leaves_whole_files(ending: AttemptEnd) -> bool:
    """Says whether a job ended by itself. One that was killed may have left a download cut short."""
    return ending.by is EndReason.EXIT and (ending.exit_code or 0) < _LOWEST_CODE_OF_A_SIGNAL


def _without_broken_links(chosen: dict[str, Manifest]) -> dict[str, Manifest]:
    """Leaves out each download that links to an absent one, as a Hugging Face model does to its weights."""

    def is_broken(link: Link) -> bool:
        target = posixpath.normpath(posixpath.join(changes.parent_of(link.path), link.target))
        other = download_folders.download_of(os.fsdecode(target))
        return other is not None and other not in chosen

    return {
        path: listed
        for path, listed in chosen.items()
        if not any(is_broken(entry) for entry in listed.entries if isinstance(entry, Link))
    }


class Downloads:
    """The downloads in one attempt's home folder. No failure here fails the attempt."""

    def __init__(
        self, cache: UserCache, workspace: Workspace, assignment: Assignment, disk_bytes_max: int
    ) -> None:
        self._cache = cache
        self._workspace = workspace
        self._given: dict[str, Manifest] = {}
        self._hashes = FileHashCache()
        self._bytes_max = _SHARE_OF_LIMITS * min(disk_bytes_max, assignment.quota_bytes or disk_bytes_max)
        spec = assignment.spec
        if not (spec.network or any(name in spec.env for name in _OFFLINE_VARIABLES)):
            self._bytes_max = min(self._bytes_max, _BYTES_FOR_ANY_JOB)

    def provide(self) -> None:
        """Puts the most recently used downloads into the home folder, as many as fit."""
        for _ in range(_TRIES_MAX) if self._cache.downloads.exists() else ():
            try:
                self._given = _without_broken_links(dict(self._choose()))
                self._unpack()
                return
            except StoreError:  # The damaged chunk has been dropped, so its download is left out next time.
                self._remove()
            except OSError:
                self._remove()
                return

    def start_again(self) -> None:
        """Replaces the downloads in the home folder with those that are kept."""
        self._remove()
        self.provide()

    def keep(self, is_interrupted: Callable[[], bool]) -> None:
        """Brings the cache up to date with the home folder. No process may be left."""

        def put(data: bytes) -> bytes:
            if is_interrupted():
                raise InterruptedError
            return self._cache.put(data)

        with contextlib.suppress(OSError):
            self._workspace.check_ours()
            present = self._scan()
            for path in self._given.keys() - present.keys():
                self._record_of(path).unlink(missing_ok=True)
            for path, found in present.items():
                with contextlib.suppress(OSError, StoreError):
                    self._keep_one(path, found, put)

    def _choose(self) -> Iterator[tuple[str, Manifest]]:
        room_bytes = min(self._bytes_max, self._cache.free_bytes(self._workspace.path))
        room_entries = _ENTRIES_MAX
        records = self._cache.downloads.glob("[!.]*")
        for record in sorted(records, key=os.path.getmtime, reverse=True):
            listed = self._load(record)
            size_bytes = sum(blob.size for blob in listed.blobs())
            if size_bytes > room_bytes or len(listed.entries) > room_entries:
                continue
            path = listed.entries and download_folders.download_of(os.fsdecode(listed.entries[-1].path))
            if path and all(map(self._cache.has, listed.chunks())):
                room_bytes -= size_bytes
                room_entries -= len(listed.entries)
                yield path, listed
            else:
                record.unlink(missing_ok=True)

    def _load(self, record: Path) -> Manifest:
        """Returns a download's manifest, or an empty one if that is damaged or has gone."""
        try:
            return manifest.load(msgspec.msgpack.decode(record.read_bytes(), type=Blob), self._cache.read)
        except (StoreError, msgspec.DecodeError, FileNotFoundError):
            return Manifest()

    def _unpack(self) -> None:
        entries = changes.by_path(entry for listed in self._given.values() for entry in listed.entries)
        read = self._cache.read
        place = partial(self._cache.place, read)
        trees.restore(self._workspace.home, entries.values(), read, is_spared=lambda _: True, place=place)
        unpacked = (found for download in self._scan().values() for found in download)
        self._hashes.learn(
            ((found, entry) for found in unpacked if (entry := entries.get(os.fsencode(found.path)))),
            self._workspace.claim,
            (),
        )

    def _remove(self) -> None:
        self._given = {}
        for folder in download_folders.TOP_FOLDERS:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                trees.delete(self._workspace.home, folder)

    def _scan(self) -> dict[str, list[ScannedFile]]:
        def is_wanted(found: ScannedFile) -> bool:
            is_on_the_way = found.is_folder and download_folders.leads_to_downloads(found.path)
            return is_on_the_way or download_folders.download_of(found.path) is not None

        present: dict[str, list[ScannedFile]] = {}
        for found in trees.walk(self._workspace.home, is_wanted):
            if path := download_folders.download_of(found.path):
                present.setdefault(path, []).append(found)
        return present

    def _keep_one(self, path: str, present: list[ScannedFile], put: Callable[[bytes], bytes]) -> None:
        files = [found for found in present if found.is_file]
        new_bytes = sum(found.status.st_size for found in files if not self._hashes.knows(found))
        if len(present) > _ENTRIES_MAX or not self._cache.admits(new_bytes):
            return

        def describe(found: ScannedFile) -> Entry:
            blob = self._hashes.blob_of(found)
            entry = trees.file_entry(found, blob) if blob else trees.describe(found, put)
            return changes.with_relative_link(entry, self._workspace.home)

        described = [(found, describe(found)) for found in present]
        parents = sorted(changes.with_folders([os.fsencode(path)]))[:-1]
        listed = Manifest((*map(Folder, parents), *trees.with_hard_links(described)))
        # A file is unpacked with one date for both its last change and its last reading.
        was_read = any(found.status.st_atime_ns != found.status.st_mtime_ns for found in files)
        if was_read or listed != self._given.get(path):
            for digest in listed.chunks():
                self._cache.touch(digest)
            record = msgspec.msgpack.encode(manifest.dump(listed, put))
            self._cache.downloads.mkdir(exist_ok=True)
            disk.write_atomically(self._record_of(path), record, durable=False)
        for found, entry in described:
            if isinstance(entry, File) and self._cache.is_worth_keeping_whole(entry):
                self._cache.take_back(found, entry.blob)

    def _record_of(self, path: str) -> Path:
        return self._cache.downloads / digest_of(os.fsencode(path))[:16].hex()
