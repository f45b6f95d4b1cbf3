"""A job's folder, with what its parents or its items made laid over its own files."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import count

from msgspec.structs import replace

from harvester.messages import Bequest
from harvester_checkpoint.blobs import Blob
from harvester_checkpoint.manifest import Entry, File, Folder, Link, Manifest

_NAME_BYTES_MAX = 200


def with_bequests(
    own: Iterable[Entry], bequests: Iterable[Bequest], load: Callable[[Blob], Manifest]
) -> tuple[Entry, ...]:
    estate = Estate(own)
    for each in bequests:
        estate.inherit(each.job, by_path(load(each.inputs).entries), load(each.files).entries)
    return estate.entries


def by_path(entries: Iterable[Entry]) -> dict[bytes, Entry]:
    return {entry.path: entry for entry in entries}


def with_folders(paths: Iterable[bytes]) -> set[bytes]:
    found = set(paths)
    for path in list(found):
        while (path := path.rpartition(b"/")[0]) and path not in found:
            found.add(path)
    return found


def is_news(entry: Entry, before: Entry | None) -> bool:
    return before is None or content_of(before) != content_of(entry)


class Estate:
    """Where two makers left different things under one name, the later one's lands beside the first's."""

    def __init__(self, own: Iterable[Entry]) -> None:
        self.clashes: list[tuple[bytes, bytes]] = []
        self._entries = by_path(own)
        self._inherited: set[bytes] = set()

    @property
    def entries(self) -> tuple[Entry, ...]:
        """Each after the folder that contains it."""
        return tuple(self._entries.values())

    def inherit(self, maker: str, given: Mapping[bytes, Entry], made: Iterable[Entry]) -> None:
        made = list(made)
        news = with_folders(entry.path for entry in made if is_news(entry, given.get(entry.path)))
        places = {b"": b""}
        for entry in (entry for entry in made if entry.path in news):
            folder, _, name = entry.path.rpartition(b"/")
            path = places[entry.path] = self._place(places[folder], name, entry, maker)
            self._entries[path] = replace(entry, path=path)
            self._inherited.add(path)
            if path.rpartition(b"/")[2] != name:
                self.clashes.append((entry.path, path))

    def _place(self, folder: bytes, name: bytes, entry: Entry, maker: str) -> bytes:
        paths = (folder + b"/" + each if folder else each for each in names_for(name, maker))
        return next(path for path in paths if self._may_take(path, entry))

    def _may_take(self, path: bytes, entry: Entry) -> bool:
        present = self._entries.get(path)
        if present is None or content_of(present) == content_of(entry):
            return True
        return path not in self._inherited and not isinstance(present, Folder)


def names_for(name: bytes, maker: str) -> Iterator[bytes]:
    """The name itself, and then those to try where it is taken."""
    yield name
    stem, suffix = os.path.splitext(name[-_NAME_BYTES_MAX:])
    for number in count(1):
        yield stem + f".harvester-{maker}{f'-{number}' if number > 1 else ''}".encode() + suffix


def content_of(entry: Entry) -> object:
    if isinstance(entry, File):
        return entry.blob, entry.mode & 0o100
    return entry.target if isinstance(entry, Link) else Folder
