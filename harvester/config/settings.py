"""Works out a daemon's settings. Each is a flag and a key in `config.toml`, and the flag wins."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harvester.config.agent import AGENT_SETTINGS
from harvester.config.config_file import ConfigFile, Keys, as_text
from harvester.config.coordinator import COORDINATOR_SETTINGS, TABLES
from harvester.config.presets import PRESETS
from harvester.errors import HarvesterError

SETTINGS = {"coordinator": COORDINATOR_SETTINGS, "agent": AGENT_SETTINGS}


def resolve(daemon: str, flags: Mapping[str, object], file: Path | None) -> dict[str, Any]:
    """Returns every setting of a daemon, parsed, under its name with underscores."""
    return resolve_in(daemon, flags, ConfigFile(file))


def resolve_in(daemon: str, flags: Mapping[str, object], file: ConfigFile) -> dict[str, Any]:
    written = _written(file, daemon)
    values: dict[str, Any] = {}
    for setting in SETTINGS[daemon]:
        key = setting.key
        if flags.get(key) not in (None, ()):
            try:
                values[key] = setting.parse(as_text(flags[key]))
            except HarvesterError as error:
                raise HarvesterError(f"--{setting.name}: {error}") from None
        elif setting.name in written:
            values[key] = file.parse(written[setting.name], setting.parse)
        else:
            default = PRESETS[values.get("preset", "default")].get(setting.name, setting.default)
            values[key] = None if default is None else setting.parse(default)
    return values


def given_names(daemon: str, flags: Mapping[str, object], file: ConfigFile) -> set[str]:
    """Returns the names of the settings that a flag or the file gives."""
    flagged = (each.name for each in SETTINGS[daemon] if flags.get(each.key) not in (None, ()))
    return {*flagged, *_written(file, daemon)}


def _written(file: ConfigFile, daemon: str) -> dict[str, Keys]:
    """Finds the settings that the file gives, at its top or in a table with the daemon's name."""
    tables = [name for name in SETTINGS if isinstance(file.document.get(name), dict)]
    under = {name: file.keys((name,), [each.name for each in SETTINGS[name]]) for name in tables}
    every = [each.name for group in SETTINGS.values() for each in group]
    return file.keys((), every, apart_from=(*tables, *TABLES)) | under.get(daemon, {})
