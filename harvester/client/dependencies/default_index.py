"""Answers whether the submitter's default index has a given package, and whether agents share that index."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from enum import Enum, auto
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import msgspec

from harvester.host import package_sources, uv
from harvester.host.packages import Package
from harvester.membership.member import MemberFolder
from harvester.model import PYTHON_INDEX, PackageSources
from harvester_checkpoint.store import disk
from harvester_checkpoint.store.blobs import digest_of

if TYPE_CHECKING:
    from harvester.client.dependencies.index import Index, IndexFile

_REQUESTS_AT_ONCE = 16
_ANSWERS_KEPT = 3000

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Match(Enum):
    SAME = auto()
    DIFFERENT = auto()
    """The index has other files under that name and version."""
    ABSENT = auto()
    UNKNOWN = auto()
    """The index was not asked, or gave no answer."""


class Answer(NamedTuple):
    match: Match
    hashes: tuple[str, ...] = ()
    """If it is the same package, these are the hashes of its files for every platform."""


class DefaultIndex:
    """Compares packages with the default index, and caches the answers so that each is asked for only once.

    An answer that is out of date can fail a job, but cannot give it another package: agents check hashes.
    """

    def __init__(self, scratch: Path, *, may_ask: bool) -> None:
        self._address = uv.default_index()
        self._may_ask = may_ask and os.environ.get("UV_OFFLINE", "0").lower() in ("", "0", "false")
        self._cache = scratch / "compared.json"
        self._known: dict[str, tuple[str, ...]] = {}
        with suppress(OSError, ValueError):
            self._known = msgspec.json.decode(self._cache.read_bytes(), type=dict[str, tuple[str, ...]])

    def is_shared_by(self, machines: Sequence[PackageSources]) -> bool:
        """Tells whether all of these machines can fetch what this index has.

        Any index is taken to mirror the public one. If no machine is known yet, the first is taken to have
        this index, unless that needs a login.
        """
        if not machines:
            return not (re.match(r"\w+://[^/]*@", self._address) and MemberFolder.for_commands().has_joined)
        own = package_sources.index_digest(self._address)
        is_public = own == package_sources.index_digest(uv.PUBLIC_INDEX)
        return all(
            PYTHON_INDEX not in machine.unreachable and (is_public or machine.python_index in ("", own))
            for machine in machines
        )

    def map(self, ask: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
        """Asks about many packages side by side, and stores the answers."""
        known_before = len(self._known)
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as threads:
            results = list(threads.map(ask, items))
        if len(self._known) > known_before:
            newest = dict(list(self._known.items())[-_ANSWERS_KEPT:])
            with suppress(OSError):
                disk.write_atomically(self._cache, msgspec.json.encode(newest), durable=False)
        return results

    def compare(self, package: Package, content: str, python: str) -> Answer:
        """Compares an installed package, whose files have the digest `content`, with the index's."""

        def ask() -> list[str] | None:
            from harvester.client.dependencies import comparing

            return comparing.hashes_if_on(self._index, package, python)

        return self._answer(self._key(package.pin, content, python), ask)

    def release(self, package: Package, python: str) -> Answer:
        """Looks up the files of a package's name and version, whatever was installed under them."""

        def ask() -> list[str] | None:
            files = self._index.files_of(package.name, package.version)
            return sorted(self._index.sha256_of(file) for file in files if file.serves_python(python)) or None

        return self._answer(self._key(package.pin, python), ask)

    def _answer(self, key: str, ask: Callable[[], list[str] | None]) -> Answer:
        """Recalls or asks for the hashes of a release, which are None if the index lacks it."""
        if key not in self._known:
            if not self._may_ask:
                return Answer(Match.UNKNOWN)
            from harvester.client.dependencies import index

            try:
                hashes = ask()
            except index.ERRORS:
                return Answer(Match.UNKNOWN)
            if hashes is None:
                return Answer(Match.ABSENT)
            self._known[key] = tuple(hashes)
        return Answer(Match.SAME, self._known[key]) if self._known[key] else Answer(Match.DIFFERENT)

    def look_for(self, name: str, version: str, file: "IndexFile") -> Match:
        """Looks for one file of a release, by its hash."""
        from harvester.client.dependencies import comparing, index

        key = self._key(name, version, file.sha256 or file.url)
        if key not in self._known:
            if not self._may_ask:
                return Match.UNKNOWN
            try:
                if not comparing.has_file(self._index, name, version, file):
                    return Match.ABSENT
            except index.ERRORS:
                return Match.UNKNOWN
            self._known[key] = ()
        return Match.SAME

    @cached_property
    def _index(self) -> "Index":
        from harvester.client.dependencies.index import Index

        return Index(self._address, uv.variables(self._cache.parent))

    def _key(self, *words: str) -> str:
        return digest_of(" ".join((self._address, *words)).encode())[:16].hex()
