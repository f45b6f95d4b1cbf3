"""Combines the machine's own settings with its coordinator's, and keeps those for the next start.

The coordinator is not trusted here. Whatever it sends, only a setting that the table marks as central is
changed, and only within that setting's range.
"""

import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from harvester.config import central
from harvester.config.agent import AgentSettings
from harvester.config.definition import Bound, Setting
from harvester.config.hours import Hours
from harvester.errors import HarvesterError
from harvester.formatting.text import clip
from harvester.formatting.units import format_duration, format_size
from harvester.host.versioned_file import DamagedFile, VersionedFile
from harvester.model import LONG_TEXT_MAX
from harvester.model.central_settings import SettingAnswer, SettingStatus, SettingValues
from harvester_agent.owner.rules import usual_amounts

_log = logging.getLogger(__name__)


class _Record(Struct):
    pool: str
    settings: SettingValues


class CentralSettings:
    """Holds the settings in force, before the owner's rules are applied to them.

    On a machine that is installed for every account or is dedicated, the machine's own settings are the
    admin's, and a central value replaces them. Anywhere else its owner has chosen them, so a central value
    can only make the machine lend less than a flag or `config.toml` says.
    """

    def __init__(self, folder: Path, pool_key: bytes, own: AgentSettings, given: Collection[str]) -> None:
        self._own = own
        self._owners_choices = () if own.dedicated or own.socket else given
        self._pool = pool_key.hex()
        self._file = VersionedFile(folder / "settings.json", _Record)
        self.in_force = own
        self.answers: tuple[SettingAnswer, ...] = ()
        try:
            stored = self._file.read()
        except DamagedFile as error:
            _log.warning("%s; the coordinator will send its settings again", str(error).partition("; ")[0])
        else:
            self._adopt(stored.settings if stored and stored.pool == self._pool else ())

    def change(self, values: SettingValues) -> None:
        self._adopt(values)
        try:
            self._file.write(_Record(self._pool, values))
        except OSError as error:
            _log.warning("the coordinator's settings apply, but could not be stored: %s", error)
        for answer in self.answers:
            _log.info("the coordinator's %r: %s %s", answer.name, answer.status, answer.detail)

    def _adopt(self, values: SettingValues) -> None:
        changes = {}
        answers = []
        for name, text in values:
            try:
                setting, _ = central.find(name)
                wanted = central.parse(name, text)
                changes[setting.key] = allowed = self._nearest_allowed(setting, wanted)
            except HarvesterError as error:
                answers.append(
                    SettingAnswer(name, text, SettingStatus.REFUSED, clip(str(error), LONG_TEXT_MAX))
                )
                continue
            if allowed == wanted:
                answers.append(SettingAnswer(name, text, SettingStatus.APPLIED))
            else:
                detail = f"it goes no further than {_as_text(setting, allowed)}"
                answers.append(SettingAnswer(name, text, SettingStatus.LIMITED, detail))
        self.in_force = replace(self._own, **changes)
        self.answers = tuple(answers)

    def _nearest_allowed(self, setting: Setting, wanted: Any) -> Any:
        own = getattr(self._own, setting.key)
        if isinstance(wanted, Hours):
            if setting.name in self._owners_choices and not wanted.are_within(own):
                raise HarvesterError("those are not within the hours that its agent was started with")
            return wanted
        least, most = self._range(setting, own)
        allowed = wanted if least is None else max(wanted, least)
        allowed = allowed if most is None else min(allowed, most)
        if isinstance(wanted, bool) and allowed != wanted:
            raise HarvesterError(f"only the machine's own settings can make it {str(wanted).lower()}")
        return allowed

    def _range(self, setting: Setting, own: Any) -> tuple[Any, Any]:
        """Returns the least and the most that a coordinator may set. The range holds the machine's value."""
        assert setting.central is not None
        least = self._value_of(setting, setting.central.least)
        most = self._value_of(setting, setting.central.most)
        if own is not None:
            least = None if least is None else min(least, own)
            most = None if most is None else max(most, own)
        if setting.name not in self._owners_choices:
            return least, most
        return (own, most) if setting.central.lower_lends_more else (least, own)

    def _value_of(self, setting: Setting, bound: str | Bound | None) -> Any:
        match bound:
            case Bound.OWN:
                return getattr(self._own, setting.key)
            case Bound.USUAL:
                return getattr(usual_amounts(dedicated=self._own.dedicated), setting.key)
            case str():
                return setting.parse(bound)


def _as_text(setting: Setting, value: Any) -> str:
    if setting.metavar == "DURATION":
        return format_duration(value)
    return format_size(value) if setting.metavar == "SIZE" else f"{value:g}"
