"""Splits `arguments` and `environment`. A value in double quotes has the new syntax."""

import re

from harvester.errors import HarvesterError
from harvester.formatting.text import clip

_BARE_WORD = re.compile(r"[^ \t\r\n]+")
_QUOTED = re.compile(r"'((?:[^']|'')*+)'")
_WORD = re.compile(rf"(?:[^ \t\r\n']|{_QUOTED.pattern})++")


def split_arguments(text: str) -> list[str]:
    if text.startswith('"'):
        return _words_in_quotes(text)
    if '"' in text:
        if '"' in text.replace('\\"', ""):
            raise HarvesterError(
                f"{clip(text, 80)!r} has a bare double quote; to keep words together, write the whole "
                "value like \"a 'b c'\""
            )
        text = text.replace('\\"', '"')
    return _BARE_WORD.findall(text)


def split_environment(text: str) -> dict[str, str]:
    if text.startswith('"'):
        entries = _words_in_quotes(text)
    else:
        entries = [each.lstrip() for each in re.split("[;\n]", text) if each.strip()]
    variables = {}
    for entry in entries:
        name, has_value, value = entry.partition("=")
        if not name or not has_value:
            raise HarvesterError(f"{clip(entry, 80)!r} is not NAME=VALUE; write it like \"A=1 B='x y'\"")
        variables[name] = value
    return variables


def _words_in_quotes(text: str) -> list[str]:
    """Single quotes keep words together, and a quote of either kind is doubled to stand for itself."""
    inner = text[1:-1]
    if len(text) < 2 or not text.endswith('"') or '"' in inner.replace('""', ""):
        raise HarvesterError(
            f"{clip(text, 80)!r} must be one text in double quotes; double any double quote inside it, "
            "and keep words together with single quotes"
        )
    inner = inner.replace('""', '"')
    if "'" not in inner:
        return _BARE_WORD.findall(inner)
    if inner.count("'") % 2:
        raise HarvesterError(f"{clip(text, 80)!r} has a single quote that is not closed; close it")
    words = (found[0] for found in _WORD.finditer(inner))
    return [_QUOTED.sub(lambda found: found[1].replace("''", "'"), word) for word in words]
