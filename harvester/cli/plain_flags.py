"""Reads a daemon's flags without click, which would otherwise stay in memory for as long as the daemon runs.

It reads only what is plainly right. Anything else, such as `--help` or a mistake, is left to click.
"""

from collections.abc import Sequence

from harvester.config.settings import SETTINGS
from harvester.host.terminal import notice


def read(daemon: str, words: Sequence[str]) -> dict[str, object] | None:
    """Returns the flags that are given, with the values that click would give them, or else None."""
    settings = {f"--{setting.name}": setting for setting in SETTINGS[daemon]}
    given: dict[str, list[str]] = {}
    unread = iter(words)
    for word in unread:
        flag, equals, attached = word.partition("=")
        if flag not in settings:
            return None
        is_switch = settings[flag].metavar is None
        value = attached if equals or is_switch else next(unread, None)
        if value is None or (is_switch and equals):
            return None
        given.setdefault(flag, []).append(value)
    flags: dict[str, object] = {}
    for flag, values in given.items():
        setting = settings[flag]
        if setting.metavar is None:
            flags[setting.key] = True
        elif setting.metavar == "LIST":
            flags[setting.key] = tuple(values)
        else:
            flags[setting.key] = values[-1]
            if len(set(values)) > 1:
                notice(f"{flag} is given twice; only the last one counts")
    return flags
