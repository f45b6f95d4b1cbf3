"""Stores the pause and the rules that logins have chosen at a shared desktop, until those logins end.

They are kept apart from what root has chosen, which lasts, and which is in force again afterwards.
"""

import contextlib
from collections.abc import Collection
from pathlib import Path

from msgspec import Struct

from harvester.host.versioned_file import DamagedFile, VersionedFile
from harvester_agent.owner.pause import Pause


class _Choices(Struct):
    pause: Pause | None = None
    rules: dict[str, str] = {}


class _Record(Struct):
    by_login: dict[str, _Choices] = {}


class LoginChoices:
    """Each pause and each rule belongs to the login that set it last."""

    def __init__(self, folder: Path) -> None:
        self._file = VersionedFile(folder / "logins.json", _Record)
        self._record = _Record()
        with contextlib.suppress(DamagedFile):  # Nothing in it was meant to last.
            self._record = self._file.read() or self._record

    @property
    def are_any(self) -> bool:
        return bool(self._record.by_login)

    @property
    def pause(self) -> Pause | None:
        return next((each.pause for each in self._record.by_login.values() if each.pause), None)

    @property
    def rules(self) -> dict[str, str]:
        return {name: text for each in self._record.by_login.values() for name, text in each.rules.items()}

    def set_pause(self, login: str, pause: Pause) -> None:
        self.drop_pause()
        self._record.by_login.setdefault(login, _Choices()).pause = pause

    def drop_pause(self) -> None:
        for choices in self._record.by_login.values():
            choices.pause = None

    def set_rule(self, login: str, name: str, text: str) -> None:
        self.drop_rules([name])
        self._record.by_login.setdefault(login, _Choices()).rules[name] = text

    def drop_rules(self, names: Collection[str]) -> None:
        for choices in self._record.by_login.values():
            choices.rules = {name: text for name, text in choices.rules.items() if name not in names}

    def keep_only(self, logins: Collection[str]) -> bool:
        """Drops the choices of every other login, and says whether there were any."""
        ended = [login for login in self._record.by_login if login not in logins]
        for login in ended:
            del self._record.by_login[login]
        return bool(ended)

    def save(self) -> None:
        if self.are_any:
            self._file.write(self._record)
        else:
            self._file.path.unlink(missing_ok=True)
