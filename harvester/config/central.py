"""Checks the settings that a coordinator gives to its agents. The command and both daemons use this."""

from typing import Any

from harvester.config.definition import Bound, Central, Setting
from harvester.config.settings import SETTINGS
from harvester.errors import HarvesterError
from harvester.formatting.text import clip, suggestion
from harvester.model import LONG_TEXT_MAX

SETTABLE = {setting.name: setting for setting in SETTINGS["agent"] if setting.central is not None}


def find(name: str) -> tuple[Setting, Central]:
    """Returns a setting and its range, or raises `HarvesterError` if no coordinator may set it."""
    for setting in SETTINGS["agent"]:
        if setting.name == name and setting.central is not None:
            return setting, setting.central
        if setting.name == name:
            raise HarvesterError(
                f"{name} can be set only at the machine, so that no coordinator can weaken its sandbox or "
                "override its owner; put it in the config.toml there"
            )
    if any(setting.name == name for setting in SETTINGS["coordinator"]):
        raise HarvesterError(f"{name} is the coordinator's own setting; put it in its config.toml")
    raise HarvesterError(f"there is no setting {clip(name, 40)!r}; {suggestion(name, SETTABLE)}")


def parse(name: str, text: str) -> Any:
    setting, _ = find(name)
    if len(text) > LONG_TEXT_MAX or not text.isprintable():
        raise HarvesterError(f"{name}: give a value of at most {LONG_TEXT_MAX} printable characters")
    try:
        return setting.parse(text)
    except HarvesterError as error:
        raise HarvesterError(f"{name}: {error}") from None


def range_warning(name: str, text: str) -> str:
    """Says what a machine with the default settings would use instead of this value, if anything."""
    setting, allowed = find(name)
    value = parse(name, text)
    for bound, is_least in ((allowed.least, True), (allowed.most, False)):
        edge = setting.default if isinstance(bound, Bound) else bound
        if edge is not None and (value < parse(name, edge) if is_least else value > parse(name, edge)):
            return (
                f"{name} {text} is beyond what a coordinator may set, so machines will use {edge}, "
                "unless their own settings allow another value"
            )
    return ""
