"""Brings a job's files into a local folder.

Something local is replaced only if it is what the job was given, by you or by its parents, or what an earlier
fetch of the job put there. Otherwise the job's copy lands beside it. Nothing is deleted, and no link is
followed.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from harvester import units
from harvester.channel import Channel
from harvester.client.following import of_other_ranks
from harvester.estate import by_path, is_news, names_for, with_bequests
from harvester.member import MemberFolder
from harvester.messages import Gather, Gathered, Progress
from harvester.model import State
from harvester.terminal import notice, progress_bar
from harvester.text import some_of
from harvester.transfer import Transfer
from harvester_checkpoint import disk, paths, trees
from harvester_checkpoint.blobs import digest_of
from harvester_checkpoint.manifest import Entry, File, Folder, Link, Manifest
from harvester_checkpoint.store import ChunkStore

_DISPLACED_TOLD = 20


def bring_back(
    channel: Channel, progress: Progress, root: Path, member: MemberFolder, *, unchanged_too: bool = False
) -> None:
    """A parallel job's ranks one after the other, and an array's tasks together."""
    job, harvest = progress.job, progress.harvest
    if progress.kind == "plain":
        manifests = [each.files for each in (progress, *of_other_ranks(channel, progress)) if each.files]
    elif progress.kind == "calls":
        return
    else:
        manifests = list((harvest := harvest or channel.call(Gather(job.id), Gathered).harvest).manifests)
    receipts = _Receipts(member, job.id)
    for files in (each for each in manifests if each != progress.inputs or unchanged_too):
        with progress_bar("receiving") as on_progress:
            transfer = Transfer(channel, on_progress, job=job.id)
            given, made = (by_path(transfer.read_manifest(each).entries) for each in (progress.inputs, files))
            start = with_bequests(given.values(), progress.inherited, transfer.read_manifest)
            from_parents = (_fingerprint(entry) for entry in start if entry != given.get(entry.path))
            delivery = Delivery(root, job.id, given, fetched=(*receipts.read(), *from_parents))
            if (due := delivery.due(made.values(), unchanged_too)) and job.state is not State.DONE:
                receipts.add(due)
            delivery.put_all(due, transfer)
        delivery.report([] if harvest else sorted(given.keys() - made.keys()))
    if job.state is State.DONE:
        receipts.discard()
    if harvest and harvest.clash_count:
        path, beside = harvest.clashes[0]
        others = sorted({each for each, _ in harvest.clashes} - {path})
        notice(
            f"several tasks wrote {some_of([path, *others])}, and each one's is kept: the first has the "
            f"name, and the rest ({harvest.clash_count:,}) lie beside it, such as {beside}"
        )


class Delivery:
    def __init__(self, root: Path, job: str, given: dict[bytes, Entry], fetched: Iterable[str] = ()) -> None:
        self._root = root
        self._job = job
        self._given = given
        self._fetched = set(fetched)
        self._replaceable = {*map(_fingerprint, given.values()), *self._fetched}
        self._folders = {b"": root}
        self._written: list[str] = []
        self._displaced: list[tuple[bytes, Path]] = []
        self._beside: set[Path] = set()

    def due(self, made: Iterable[Entry], unchanged_too: bool = False) -> list[Entry]:
        return [entry for entry in made if self._is_due(entry, unchanged_too)]

    def put_all(self, due: list[Entry], transfer: Transfer) -> None:
        """A later call may replace what this one puts."""
        if not due:
            return
        self._folders, errors = {b"": self._root}, []
        with _scratch_store(self._root) as store:
            transfer.download(Manifest(tuple(due)).chunks(), store)
            for entry in due:
                try:
                    self._put(entry, store)
                except OSError as error:
                    errors.append(error)
        self._fetched.update(prints := [*map(_fingerprint, due)])
        self._replaceable.update(prints)
        if errors:
            raise errors[0]

    def _is_due(self, entry: Entry, unchanged_too: bool) -> bool:
        local = self._root.joinpath(*map(_local_name, entry.path.split(b"/")))
        is_unchanged = not is_news(entry, self._given.get(entry.path))
        if not os.path.lexists(local):
            return unchanged_too or not is_unchanged
        if is_unchanged and not self._fetched:
            return False
        present = _describe(local, entry.path)
        if not is_news(entry, present):
            return False
        # An earlier fetch may have put here what the job has since changed back.
        return not is_unchanged or (present is not None and _fingerprint(present) in self._fetched)

    def _put(self, entry: Entry, store: ChunkStore) -> None:
        if isinstance(entry, Folder):
            self._folder(entry.path)
            return
        scratch = disk.scratch_beside(self._folder(entry.path.rpartition(b"/")[0]) / "file")
        try:
            trees.write(scratch, entry, store.get)
            scratch.replace(target := self._target(entry))  # Chosen last, in case of an edit just now.
        finally:
            scratch.unlink(missing_ok=True)
        self._written.append(str(target.relative_to(self._root)))

    def report(self, deleted: list[bytes]) -> None:
        if self._written:
            notice(f"brought back {units.count(len(self._written), 'file')}: {some_of(self._written)}")
        self.report_displaced()
        if kept := [name for name in map(os.fsdecode, deleted) if os.path.lexists(self._root / name)]:
            notice(f"deleted by the job, and kept here: {some_of(kept)}")

    def report_displaced(self) -> None:
        for path, beside in self._displaced[:_DISPLACED_TOLD]:
            notice(
                f"{os.fsdecode(path)} here is not what the job was given, so it is kept; "
                f"the job's copy is {beside.relative_to(self._root)}"
            )
        if (more := len(self._displaced) - _DISPLACED_TOLD) > 0:
            notice(f"so it is with {units.count(more, 'more file')}")
        self._displaced = []

    def _folder(self, path: bytes) -> Path:
        """A real folder inside the root, made if need be."""
        if path not in self._folders:
            target = self._folders[path] = self._target(Folder(path))
            if target.is_symlink() or not target.is_dir():
                target.unlink(missing_ok=True)
                target.mkdir()
        return self._folders[path]

    def _target(self, entry: Entry) -> Path:
        parent, _, name = entry.path.rpartition(b"/")
        folder = self._folder(parent)
        own = folder / _local_name(name)
        candidates = (folder / _local_name(each) for each in names_for(name, self._job))
        target = next(candidate for candidate in candidates if self._may_take(candidate, entry))
        if target != own and target not in self._beside:
            self._beside.add(target)
            self._displaced.append((entry.path, target))
        return target

    def _may_take(self, local: Path, entry: Entry) -> bool:
        if not os.path.lexists(local):
            return True
        present = _describe(local, entry.path)
        if present is None or isinstance(present, Folder):
            return present == entry
        return _fingerprint(present) == _fingerprint(entry) or _fingerprint(present) in self._replaceable


class _Receipts:
    """What fetches of a job that is not done wrote, so that the next does not take it for the user's work."""

    def __init__(self, member: MemberFolder, job: str) -> None:
        self._member = member
        self._path = member.path / "fetched" / job

    def read(self) -> list[str]:
        return self._path.read_text().split() if self._path.exists() else []

    def add(self, entries: list[Entry]) -> None:
        self._member.make("fetched")
        disk.write_atomically(self._path, "\n".join({*self.read(), *map(_fingerprint, entries)}).encode())

    def discard(self) -> None:
        self._path.unlink(missing_ok=True)


@contextmanager
def _scratch_store(parent: Path) -> Iterator[ChunkStore]:
    folder = disk.scratch_beside(parent / "chunks")
    try:
        yield ChunkStore(folder)
    finally:
        disk.remove(folder)


def _local_name(name: bytes) -> str:
    return paths.legal_name(os.fsdecode(name))


def _describe(local: Path, path: bytes) -> Entry | None:
    """None if there is nothing, or nothing that can be compared."""
    try:
        found = trees.Found(os.fsdecode(path), str(local), os.lstat(local))
        return trees.describe(found) if found.is_file or found.is_folder or found.is_link else None
    except OSError:
        return None


def _fingerprint(entry: Entry) -> str:
    """Of its path and content."""
    content = entry.blob if isinstance(entry, File) else entry.target if isinstance(entry, Link) else None
    return digest_of(msgspec.msgpack.encode((entry.path, content))).hex()
