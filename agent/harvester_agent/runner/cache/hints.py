"""Remembers a few chunks of each recent job, so that homes can be told roughly what the cache holds."""

import contextlib
import threading
from collections.abc import Callable, Iterable
from pathlib import Path

from msgspec import Struct

from harvester.errors import HarvesterError
from harvester.host.versioned_file import VersionedFile
from harvester.model import DATA_HINTS_MAX


class Hint(Struct, frozen=True):
    home: str
    number: int
    """The home knows the data by this number, which `harvester.jobs.data_hints` makes."""
    chunk: str
    """The hint holds for as long as the cache has this file."""


class _Stored(Struct):
    hints: list[Hint]


class Hints:
    """Keeps the newest hints, in a file too. Any thread may call it."""

    def __init__(self, folder: Path, announce: Callable[[dict[str, frozenset[int]]], None]) -> None:
        """`announce` gets all of the numbers by home, whenever they have changed."""
        self._folder = folder
        self._file = VersionedFile(folder / "hints.json", _Stored)
        self._announce = announce
        self._lock = threading.Lock()
        self._hints: list[Hint] = []
        with contextlib.suppress(HarvesterError, OSError):
            if stored := self._file.read():
                self.add(stored.hints)

    def add(self, hints: Iterable[Hint] = ()) -> None:
        """Adds these hints, and drops any whose chunk has gone."""
        with self._lock:
            before = self._hints
            newest_first = dict.fromkeys((*hints, *before))
            true = [hint for hint in newest_first if (self._folder / hint.chunk).exists()]
            self._hints = true[:DATA_HINTS_MAX]
            if set(self._hints) == set(before):
                return
            homes = {hint.home for hint in self._hints}
            self._announce({home: self._numbers_for(home) for home in homes})
            with contextlib.suppress(OSError):
                self._file.write(_Stored(self._hints), durable=False)

    def _numbers_for(self, home: str) -> frozenset[int]:
        return frozenset(hint.number for hint in self._hints if hint.home == home)
