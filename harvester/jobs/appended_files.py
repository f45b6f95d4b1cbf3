"""Joins what several jobs or tasks have appended to one file, as a shared file system would have.

The coordinator, the agent and the submitter each work out a job's starting files, so all of this depends
only on manifests and chunks.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import NamedTuple

from msgspec.structs import replace

from harvester.jobs import changes
from harvester.jobs.changes import Tree
from harvester_checkpoint.store.blobs import CHUNK_BYTES, Blob, KeepChunk, digest_of
from harvester_checkpoint.store.manifest import Entry, File, Folder, Inherited, Manifest, Redirections

_APPENDED_BYTES_MAX = 32 << 20
"""A file that has grown by more than this counts as written whole, since an addition is held in memory."""
_COMPARED_BYTES_MAX = 64 << 20
EMPTY = Blob(0, ())


class Contents:
    """Reads parts of blobs, and makes new blobs."""

    def __init__(self, read: Callable[[bytes, int], bytes], keep: KeepChunk) -> None:
        """`read` is given a chunk's digest and length. It must also find what `keep` has been given."""
        self._read = lru_cache(maxsize=4)(read)
        self._keep = keep

    def stream(self, blob: Blob, start: int, stop: int) -> Iterator[bytes]:
        for offset in range(start - start % CHUNK_BYTES, stop, CHUNK_BYTES):
            chunk = self._read(blob.chunks[offset // CHUNK_BYTES], min(CHUNK_BYTES, blob.size - offset))
            yield chunk[max(start - offset, 0) : stop - offset]

    def read(self, blob: Blob, start: int, stop: int) -> bytes:
        return b"".join(self.stream(blob, start, stop))

    def starts_with(self, blob: Blob, prefix: Blob) -> bool:
        whole, rest = divmod(prefix.size, CHUNK_BYTES)
        if blob.size < prefix.size or blob.chunks[:whole] != prefix.chunks[:whole]:
            return False
        return not rest or digest_of(self.read(blob, prefix.size - rest, prefix.size)) == prefix.chunks[-1]

    def join(self, parts: Iterable[bytes]) -> Blob:
        pending = bytearray()
        chunks = []
        size = 0
        for part in parts:
            size += len(part)
            pending += part
            while len(pending) >= CHUNK_BYTES:
                chunks.append(self._keep(bytes(pending[:CHUNK_BYTES])))
                del pending[:CHUNK_BYTES]
        if pending:
            chunks.append(self._keep(bytes(pending)))
        return Blob(size, tuple(chunks))

    def has_lines_of(self, blob: Blob, path: os.PathLike[str]) -> bool:
        """Tells whether a local file holds the same lines as a blob, in any order."""
        if blob.size > _COMPARED_BYTES_MAX:
            return False
        with open(path, "rb") as file:
            return _lines(file.read(blob.size + 1)) == _lines(self.read(blob, 0, blob.size))


def is_said_to_be_appended(entry: Entry, redirections: Redirections) -> bool:
    return _closeness(entry, redirections.appended) > 0


def was_appended_to(entry: File, before: File | None, redirections: Redirections, contents: Contents) -> bool:
    """A task has appended if its script says so, or if it has only added lines to a text file."""
    if entry.link_group or _is_overwritten(entry, redirections):
        return False
    if before and changes.has_new_mode(entry, before):
        return False
    start = before.blob.size if before else 0
    is_stated = is_said_to_be_appended(entry, redirections)
    if not (is_stated or start) or not 0 < entry.blob.size - start <= _APPENDED_BYTES_MAX:
        return False
    if before and not contents.starts_with(entry.blob, before.blob):
        return False
    if is_stated:
        return True
    end = contents.read(entry.blob, start - start % CHUNK_BYTES, start)
    return (not end or _is_lines(end)) and _is_lines(contents.read(entry.blob, start, entry.blob.size))


class Growth(NamedTuple):
    """A file of a result, as a beginning and the additions that follow it."""

    blob: Blob
    is_rewritten: bool
    """The beginning is itself the work of the job, or of one that it came after."""
    additions: tuple[tuple[str, int], ...]
    """Each pair is a maker and the number of its bytes."""

    @property
    def beginning_bytes(self) -> int:
        return self.blob.size - sum(size for _, size in self.additions)


def growths_in(
    result: Manifest, given: Tree, redirections: Redirections | None, maker: str, contents: Contents
) -> dict[bytes, Growth]:
    """Finds the files of a result that its maker, or a job that it came after, has appended to."""
    inherited = {each.file.path: each for each in result.inherited}
    growths = {}
    for entry in result.entries if redirections or inherited else ():
        earlier = inherited.get(entry.path)
        before = earlier.file if earlier else given.get(entry.path)
        if not (isinstance(entry, File) and isinstance(before, File | None)):
            continue
        is_rewritten = bool(earlier and earlier.is_rewritten)
        additions = earlier.additions if earlier else ()
        if changes.is_changed(entry, before):
            start = before.blob.size if before else 0
            if redirections and entry.path in redirections.emptied_logs:
                is_rewritten |= start > 0
                additions = ((maker, entry.blob.size),)
            elif redirections and _has_grown(entry, before, redirections, contents):
                additions += ((maker, entry.blob.size - start),)
            elif not changes.has_same_content(entry, before):
                continue
        growth = Growth(entry.blob, is_rewritten, additions)
        if additions and growth.beginning_bytes >= 0:
            growths[entry.path] = growth
    return growths


def _has_grown(entry: File, before: File | None, redirections: Redirections, contents: Contents) -> bool:
    if entry.path in redirections.continued_logs:
        return contents.starts_with(entry.blob, before.blob if before else EMPTY)
    return was_appended_to(entry, before, redirections, contents)


def are_named_for_appending(paths: Iterable[bytes], redirections: Redirections | None) -> set[bytes]:
    """Returns those of the paths whose very names a script has after `>>`."""
    names = set(map(os.fsencode, redirections.appended)) if redirections else set()
    return {path for path in paths if path.rpartition(b"/")[2] in names}


class _Addition(NamedTuple):
    file: File
    start: int
    stop: int
    beginning_bytes: int


class AppendedFiles:
    """Holds additions back while the other changes are merged, and then puts each one in its file once."""

    def __init__(self, contents: Contents) -> None:
        self.unjoined: set[bytes] = set()
        """These files lack some of their additions."""
        self._contents = contents
        self._additions: dict[bytes, dict[str, _Addition]] = {}
        self._delivered: set[tuple[bytes, str]] = set()

    def note(self, file: File, growth: Growth, *, is_delivered: bool = False) -> None:
        """An addition that is delivered is in the base tree already, unless its user has removed it."""
        start = beginning_bytes = growth.beginning_bytes
        additions = self._additions.setdefault(file.path, {})
        for maker, size in growth.additions:
            additions.setdefault(maker, _Addition(file, start, start + size, beginning_bytes))
            if is_delivered:
                self._delivered.add((file.path, maker))
            start += size

    def beginning_of(self, file: File, growth: Growth) -> File:
        return replace(
            file, blob=self._contents.join(self._contents.stream(file.blob, 0, growth.beginning_bytes))
        )

    def join(self, entries: dict[bytes, Entry], base: Tree) -> dict[bytes, Inherited]:
        """Changes the entries that have been merged over `base`, and describes each file that has grown."""
        grown = {}
        for path, additions in self._additions.items():
            due = {maker: each for maker, each in additions.items() if (path, maker) not in self._delivered}
            if not due:
                continue
            present = entries.get(path)
            is_rewritten = not changes.has_same_content(present, base.get(path)) if present else path in base
            folders = sorted(changes.with_folders([path]) - {path})
            blob = None
            if isinstance(present, File | None) and all(
                isinstance(entries.setdefault(folder, Folder(folder)), Folder) for folder in folders
            ):
                beginning = present.blob if present else EMPTY
                blob = self._joined(beginning, additions, due, may_hold_some=not is_rewritten)
            if blob is None:
                self.unjoined.add(path)
                continue
            latest = max((each.file for each in due.values()), key=lambda file: file.mtime_ns)
            entries[path] = file = replace(latest, blob=blob, link_group=None)
            sizes = tuple((maker, each.stop - each.start) for maker, each in due.items())
            grown[path] = Inherited(file, is_rewritten, sizes)
        return grown

    def _joined(
        self,
        present: Blob,
        additions: Mapping[str, _Addition],
        due: Mapping[str, _Addition],
        *,
        may_hold_some: bool,
    ) -> Blob | None:
        contents = self._contents
        first, *others = due.values()
        is_one_file = len(due) == len(additions) and all(each.file is first.file for each in others)
        reaches_additions = present.size == first.beginning_bytes or (
            may_hold_some and present.size > first.beginning_bytes
        )
        if is_one_file and reaches_additions and contents.starts_with(first.file.blob, present):
            return first.file.blob
        beginning: Iterable[bytes] = contents.stream(present, 0, present.size)
        if may_hold_some and any(present.size > each.beginning_bytes for each in due.values()):
            if (kept := self._without_early_lines(present, additions, due)) is None:
                return None
            beginning = [kept]
        added = (contents.stream(each.file.blob, each.start, each.stop) for each in due.values())
        return contents.join(data for part in (beginning, *added) for data in part)

    def _without_early_lines(
        self, present: Blob, additions: Mapping[str, _Addition], due: Mapping[str, _Addition]
    ) -> bytes | None:
        """A job's inputs have the lines of those tasks that were delivered before it was submitted.

        This removes them, so that they do not come twice. It returns None if they cannot be told apart.
        """
        if present.size > _COMPARED_BYTES_MAX:
            return None
        data = self._contents.read(present, 0, present.size)
        least = min(each.beginning_bytes for each in due.values())
        cut = max(data.rfind(b"\n") + 1, least)
        unfinished = data[cut:]
        is_accounted_for = not unfinished
        unclaimed: Counter[bytes] = Counter()
        early: Counter[bytes] = Counter()
        opened = cut
        # An addition can lie only after the bytes that its maker found, so the latest makers claim first.
        for maker, each in sorted(
            additions.items(), key=lambda pair: (-pair[1].beginning_bytes, pair[0] in due)
        ):
            if each.beginning_bytes < opened:
                unclaimed.update(_lines(data[each.beginning_bytes : opened]))
                opened = each.beginning_bytes
            added = self._contents.read(each.file.blob, each.start, each.stop)
            if not is_accounted_for and unfinished in added:
                is_accounted_for = True
                unfinished = b"" if maker in due else unfinished
            claimed = _lines(added) & unclaimed
            unclaimed.subtract(claimed)
            if maker in due:
                early.update(claimed)
        if not is_accounted_for:
            return None
        kept = []
        for line in reversed(data[least:cut].splitlines(keepends=True)):
            if early[line]:
                early[line] -= 1
            else:
                kept.append(line)
        return b"".join((data[:least], *reversed(kept), unfinished))


def _is_overwritten(entry: Entry, redirections: Redirections) -> bool:
    """The closer pattern decides, so `> $N.txt` says nothing of the file in `>> all.txt`."""
    closeness = _closeness(entry, redirections.overwritten)
    return closeness > 0 and closeness >= _closeness(entry, redirections.appended)


def _closeness(entry: Entry, patterns: Iterable[str]) -> int:
    """Counts the characters of a file's name that the best pattern spells out. It is 0 if none matches."""
    name = os.fsdecode(entry.path.rpartition(b"/")[2])
    return max((len(each.replace("*", "")) for each in patterns if fnmatchcase(name, each)), default=0)


def _is_lines(data: bytes) -> bool:
    return data.endswith(b"\n") and b"\0" not in data


def _lines(data: bytes) -> Counter[bytes]:
    return Counter(data.splitlines(keepends=True))
