"""Delivers a running job's files as they are now, by the rules for a checkpoint's files.

The job goes on while they are read, so a file may be half written, or missed while it is renamed. Therefore
no file that the user gave to the job is deleted, and the original of one that is replaced goes to the trash.
"""

import contextlib
import io
import os
import tempfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import IO

from msgspec.structs import replace

from harvester.client.delivery import notices, steps
from harvester.client.delivery.existing_files import local_path
from harvester.client.delivery.plan import Result
from harvester.client.delivery.receipts import Receipts
from harvester.client.job_files import (
    FILES_MAX,
    FileInfo,
    FileKind,
    LiveFiles,
    NoSuchFile,
    Source,
    Unreadable,
    open_job_files,
    resolve_in,
)
from harvester.client.watch import current
from harvester.errors import HarvesterError
from harvester.formatting.text import some_of
from harvester.host.terminal import notice, progress_bar
from harvester.jobs import changes, links
from harvester.jobs.changes import Tree
from harvester.membership.member import MemberFolder
from harvester.protocol.rpc import RpcClient
from harvester.protocol.stream import StreamBroken
from harvester.protocol.transfer import Transfer
from harvester_checkpoint.store import trees
from harvester_checkpoint.store.blobs import CHUNK_BYTES, Blob, Data, digest_of
from harvester_checkpoint.store.manifest import Entry, File, Folder, Link


def bring_live_files(
    channel: RpcClient,
    job: str,
    root: Path,
    member: MemberFolder,
    *,
    task: int | None,
    rank: int | None,
    left_out: Collection[bytes] = (),
) -> bool:
    """Returns False, with nothing done, if the job is on no machine and an ordinary fetch serves."""
    progress = current(channel, job)
    job = progress.job.id
    transfer = Transfer(channel, job=job)
    given = changes.by_path(transfer.read_manifest(progress.inputs).entries)
    receipts = Receipts(root, member.path / "fetched" / job)

    def read_tree(spool: "_Spool") -> Tree | None:
        with open_job_files(channel, job, task=task, rank=rank or 0) as files:
            if isinstance(files, LiveFiles):
                notice(files.description)
                return _TreeReader(files, given, root, receipts, spool).read()
            if files.source is Source.INPUTS:
                raise HarvesterError(f"{files.state}, with no checkpoint or result")
            notice(files.description)
            return None if task is None and rank is None else steps.without_settings(files.tree, job)

    with contextlib.closing(_Spool(root, transfer)) as spool:
        try:
            made = read_tree(spool)
        except StreamBroken as error:
            notice(f"{error}; starting again")
            made = read_tree(spool)
        if made is None:
            return False
        # What an earlier fetch brought may be another task's, and is then no concern of this one.
        is_whole_job = sum(progress.job.tasks.values()) == 1
        fetched = {path for path in receipts.paths if is_whole_job and (path in made or path not in given)}
        result = Result(job, given, made, (), fetched, unchanged_too=True, may_be_half_written=True)
        result = result.without(left_out)
        root.mkdir(parents=True, exist_ok=True)
        plan = steps.deliver(channel, result, root, member, receipts.fingerprints, fetch=spool.fetch)
    receipts.add(plan, result.made)
    notices.report_written(plan)
    notices.report_surprises(plan, job)
    if plan.conflicts:
        notice("to have them all under their own names, fetch them `--to` another folder")
    return True


class _Spool:
    """Keeps the chunks that were read from the machine in a nameless file, on the disk that they are for."""

    def __init__(self, root: Path, transfer: Transfer) -> None:
        self._root = root
        self._transfer = transfer
        self._file: IO[bytes] = io.BytesIO()
        self._offsets: dict[bytes, int] = {}

    def keep(self, data: Data) -> bytes:
        if not self._offsets:
            self._root.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=self._root)  # noqa: SIM115
        if (digest := digest_of(data)) not in self._offsets:
            self._offsets[digest] = self._file.seek(0, os.SEEK_END)
            self._file.write(data)
        return digest

    def fetch(self, chunks: Mapping[bytes, int]) -> Iterator[tuple[bytes, bytes]]:
        """Yields chunks from here, and those of the job's inputs from the coordinator."""
        for digest in chunks.keys() & self._offsets:
            self._file.seek(self._offsets[digest])
            yield digest, self._file.read(chunks[digest])
        yield from self._transfer.fetch(
            {each: size for each, size in chunks.items() if each not in self._offsets}
        )

    def close(self) -> None:
        self._file.close()


class _TreeReader:
    """Reads a running job's tree. A file with the size and date of an input or a fetched one is not sent."""

    def __init__(self, files: LiveFiles, given: Tree, root: Path, receipts: Receipts, spool: _Spool) -> None:
        self._files = files
        self._given = given
        self._root = root
        self._receipts = receipts
        self._spool = spool
        self._left_out: list[str] = []

    def read(self) -> Tree:
        listed = dict(self._walk())
        total = sum(info.size for info in listed.values())
        done = 0
        tree: dict[bytes, Entry] = {}
        with progress_bar("receiving") as on_progress:
            for path, info in listed.items():
                with self._skipping(path):
                    tree[path] = self._entry(path, info)
                done += info.size
                on_progress(done, total)
        outward = {path for path, entry in tree.items() if self._is_a_new_link_to_outside(entry, tree)}
        if left_out := sorted((*self._left_out, *map(os.fsdecode, outward))):
            notice(
                f"left out, as unreadable or as links that lead out of the job's folder: {some_of(left_out)}"
            )
        kept = {path: entry for path, entry in tree.items() if path not in outward}
        return steps.without_settings(kept, self._files.job)

    def _walk(self) -> Iterator[tuple[bytes, FileInfo]]:
        home = changes.home_folder_of(self._files.job)
        count = 0
        pending = [(b"", self._files.list())]
        while pending:
            prefix, listing = pending.pop()
            count += len(listing)
            if count > FILES_MAX:
                raise HarvesterError(f"job {self._files.job} has over {FILES_MAX:,} files, which is too many")
            for info in listing:
                path = prefix + info.raw_name
                if info.kind in (FileKind.FILE, FileKind.LINK):
                    yield path, info
                elif info.kind is FileKind.FOLDER:
                    if info.name == "__pycache__" or changes.is_for_settings(path, home):
                        continue
                    with self._skipping(path):
                        pending.append((path + b"/", self._files.list(os.fsdecode(path))))
                        yield path, info

    @contextlib.contextmanager
    def _skipping(self, path: bytes) -> Iterator[None]:
        try:
            yield
        except NoSuchFile:
            pass  # The job has just deleted it.
        except Unreadable:
            self._left_out.append(os.fsdecode(path))

    def _entry(self, path: bytes, info: FileInfo) -> Entry:
        if info.kind is FileKind.FOLDER:
            return Folder(path, info.mode, info.mtime_ns)
        if info.kind is FileKind.LINK:
            return Link(path, info.raw_target, info.mtime_ns)
        given = self._given.get(path)
        if isinstance(given, File) and (given.blob.size, given.mtime_ns) == (info.size, info.mtime_ns):
            return replace(given, mode=info.mode)
        blob = (self._as_fetched_before(path, info) or self._download(path)) if info.size else Blob(0, ())
        return File(path, blob, info.mode, info.mtime_ns or 0, info.is_sparse)

    def _as_fetched_before(self, path: bytes, info: FileInfo) -> Blob | None:
        if path not in self._receipts.paths:
            return None
        source = local_path(self._root, path)
        with contextlib.suppress(OSError):
            found = trees.ScannedFile(os.fsdecode(path), str(source), source.lstat())
            if found.is_file and (found.status.st_size, found.mtime_ns) == (info.size, info.mtime_ns):
                entry = trees.describe(found, self._spool.keep)
                if isinstance(entry, File) and changes.fingerprint(entry) in self._receipts.fingerprints:
                    return entry.blob
        return None

    def _download(self, path: bytes) -> Blob:
        size = 0
        chunks = []
        rest = bytearray()
        for data in self._files.read(os.fsdecode(path)):
            size += len(data)
            rest += data
            while len(rest) >= CHUNK_BYTES:
                chunks.append(self._spool.keep(bytes(rest[:CHUNK_BYTES])))
                del rest[:CHUNK_BYTES]
        if rest:
            chunks.append(self._spool.keep(bytes(rest)))
        return Blob(size, tuple(chunks))

    def _is_a_new_link_to_outside(self, entry: Entry, tree: Tree) -> bool:
        if not isinstance(entry, Link) or changes.has_same_content(entry, self._given.get(entry.path)):
            return False
        try:
            resolve_in(tree, os.fsdecode(entry.path), self._root.resolve().as_posix())
        except OSError as error:
            return isinstance(error, links.LeadsOutside)
        return False
