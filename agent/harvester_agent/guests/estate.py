"""A job's folder, with what its parents made laid over its own files."""

import os
from collections.abc import Iterable

from msgspec.structs import replace

from harvester_checkpoint.manifest import Entry, File, Folder, Link

_NAME_BYTES_MAX = 200


class Estate:
    """Where two parents made different things under one name, the later one's lands beside the first's."""

    def __init__(self, own: Iterable[Entry]) -> None:
        self._entries = {entry.path: entry for entry in own}
        self._inherited: set[bytes] = set()

    @property
    def entries(self) -> tuple[Entry, ...]:
        """Each after the folder that contains it."""
        return tuple(self._entries.values())

    def inherit(self, parent: str, given: Iterable[Entry], made: Iterable[Entry]) -> None:
        before, made = {entry.path: _content(entry) for entry in given}, list(made)
        news = {entry.path for entry in made if before.get(entry.path) != _content(entry)}
        for path in list(news):
            while (path := path.rpartition(b"/")[0]) and path not in news:
                news.add(path)
        places = {b"": b""}
        for entry in (entry for entry in made if entry.path in news):
            folder, _, name = entry.path.rpartition(b"/")
            path = places[entry.path] = self._place(places[folder], name, entry, parent)
            self._entries[path] = replace(entry, path=path)
            self._inherited.add(path)

    def _place(self, folder: bytes, name: bytes, entry: Entry, parent: str) -> bytes:
        (stem, suffix), number = os.path.splitext(name[-_NAME_BYTES_MAX:]), 0
        while True:
            present = self._entries.get(path := folder + b"/" + name if folder else name)
            if present is None or _content(present) == _content(entry):
                return path
            if path not in self._inherited and not isinstance(present, Folder):
                return path
            number += 1
            name = stem + f".harvester-{parent}{f'-{number}' if number > 1 else ''}".encode() + suffix


def _content(entry: Entry) -> object:
    if isinstance(entry, File):
        return entry.blob, entry.mode & 0o100
    return entry.target if isinstance(entry, Link) else Folder
