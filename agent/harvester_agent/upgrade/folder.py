"""Defines the files through which the agent and the updater talk.

The updater's folder lies beside the program, so the agent can read it and cannot change it. The agent answers
with two files in its own home. An old updater and a new agent share all of these during a trial, so a field
may only be added, and with a default.
"""

import sys
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from harvester.errors import HarvesterError
from harvester.model import Key
from harvester.model.upgrades import UpgradeState

REQUEST = "upgrade-request"
"""This file in the agent's home holds a signed release. Its appearance starts the updater."""
ARCHIVE = "upgrade-archive"

_Record = TypeVar("_Record", bound=Struct)


class Permission(Struct, frozen=True):
    """What `harvester install --allow-upgrades` has pinned. Nothing else ever writes it."""

    keys: tuple[Key, ...]
    home: str
    coordinators_home: str
    service: str
    """This is the name of the agent's systemd unit."""
    for_everyone: bool


class Outcome(Struct, frozen=True):
    """What the updater has made of the latest release that it was handed."""

    newest_signed_at: float
    """No release that was signed at or before this time is installed."""
    content_id: str = ""
    """If the program came from a release, this names its files."""
    release_id: str = ""
    state: UpgradeState = UpgradeState.WAITING
    detail: str = ""


class UpgradeFolder:
    def __init__(self, program: Path) -> None:
        self.program = program
        self.path = program.parent / f"{program.name}.upgrade"
        self.permission_file = self.path / "permission.json"
        self.outcome_file = self.path / "outcome.json"
        self.work = self.path / "work"
        """This exists only during an upgrade."""
        self.fallback = self.work / "fallback"
        """The updater runs from this copy of the old program while it replaces the installed one."""

    @classmethod
    def of_this_program(cls) -> "UpgradeFolder":
        return cls(Path(sys.prefix))

    def allows_upgrades_of(self, home: Path) -> bool:
        """An agent that somebody starts by hand from the installed program takes no part."""
        return self.permission_file.exists() and Path(self.permission().home) == home

    def permission(self) -> Permission:
        return _read(self.permission_file, Permission)

    def outcome(self) -> Outcome:
        return _read(self.outcome_file, Outcome)


def _read(path: Path, kind: type[_Record]) -> _Record:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (ValueError, FileNotFoundError) as error:
        raise HarvesterError(
            f"{path} is damaged ({error}); run `harvester install --no-upgrades`, and allow them again"
        ) from error
