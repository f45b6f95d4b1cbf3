"""Keeps the addresses at which a member calls its own coordinator.

`member.json` has those that the member was given, by a token or by hand. `addresses.json` has those that the
coordinator has advertised since. They are apart so that no running program ever rewrites the file of keys.
"""

import contextlib
import os
import sys
from pathlib import Path

from msgspec import Struct

from harvester.errors import HarvesterError
from harvester.host.versioned_file import VersionedFile
from harvester.model import Key
from harvester.protocol.address import Addresses

FILE = "addresses.json"


class _Given(Struct):
    """The part of `member.json` that says whom to call."""

    coordinator_key: Key
    address: str


class _Learned(Struct):
    given: _Given
    """What was learned counts only until the member is pointed somewhere else."""
    advertised: str


class StoredAddresses:
    """Reads the files for each new connection, so that running programs follow a change."""

    def __init__(self, membership_file: Path, coordinator_key: bytes, address: str) -> None:
        self._given_file = VersionedFile(membership_file, _Given)
        self._learned_file = VersionedFile(membership_file.with_name(FILE), _Learned)
        self._given = _Given(coordinator_key, address)
        self._unstored: _Learned | None = None
        """This holds what was learned if the folder could not be written to."""

    def current(self) -> Addresses:
        """Returns the advertised addresses, and then the given ones, which may lead through a tunnel."""
        with contextlib.suppress(OSError, HarvesterError):
            given = self._given_file.read()
            if given and given.coordinator_key == self._given.coordinator_key:
                Addresses.parse(given.address)
                self._given = given
        addresses = Addresses.parse(self._given.address)
        with contextlib.suppress(HarvesterError):
            if advertised := self._advertised():
                return Addresses(dict.fromkeys((*Addresses.parse(advertised), *addresses)))
        return addresses

    def learn(self, advertised: str) -> None:
        """Stores what the coordinator advertises. Empty text says that it has no such setting."""
        if advertised == self._advertised():
            return
        self._unstored = _Learned(self._given, advertised)
        with contextlib.suppress(OSError):
            # A file that root left in a service's folder would be closed to that service.
            if sys.platform == "win32" or self._learned_file.path.parent.stat().st_uid == os.geteuid():
                self._learned_file.write(self._unstored)
                self._unstored = None

    def _advertised(self) -> str:
        with contextlib.suppress(OSError, HarvesterError):
            learned = self._unstored or self._learned_file.read()
            if learned and learned.given == self._given:
                return learned.advertised
        return ""
