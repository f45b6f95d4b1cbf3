"""Fills in the patterns of `--output`, `--error` and `--input`."""

import re
from collections.abc import Mapping

_SYMBOL = re.compile("%%|%([0-9]*)([a-zA-Z])")
_WIDTH_MAX = 10


def fill_pattern(pattern: str, symbols: Mapping[str, int | str]) -> str:
    """Replaces each symbol, such as `%j` or `%4a`. As in Slurm, a backslash turns all of them off."""
    if "\\" in pattern:
        return re.sub(r"\\(.?)", r"\1", pattern)

    def replacement(found: re.Match[str]) -> str:
        if found[0] == "%%":
            return "%"
        value = symbols.get(found[2], found[0])
        width = min(int(found[1][-9:] or 0), _WIDTH_MAX)
        return str(value).zfill(width) if isinstance(value, int) else value

    return _SYMBOL.sub(replacement, pattern)


def names_the_machine(pattern: str) -> bool:
    return "\\" not in pattern and any(letter == "N" for _, letter in _SYMBOL.findall(pattern))
