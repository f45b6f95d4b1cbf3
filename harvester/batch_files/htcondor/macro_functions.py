"""The function macros, such as `$INT(x,%03d)` and `$Fn(x)`, once their arguments are known."""

import posixpath
import re
from random import Random

from harvester.batch_files.htcondor import classads
from harvester.errors import HarvesterError
from harvester.formatting.text import clip

_FORMAT = re.compile(r"((?:[^%]|%%)*%[-+ #0]*[0-9]{0,3}(?:\.[0-9]{1,2})?)l{0,2}([diuxXoeEfFgGs](?:[^%]|%%)*)")


def formatted(value: float | str, pattern: str) -> str:
    """Formats as C's `printf` does."""
    try:
        if found := _FORMAT.fullmatch(pattern):
            return (found[1] + found[2]) % value
    except TypeError:
        pass
    raise HarvesterError(f"{clip(pattern, 40)!r} is no format for {value!r}; write it like %03d or %.2f")


def integer(text: str, pattern: str = "%d") -> str:
    is_plain = text.isdecimal() and len(text) < 19
    return formatted(int(text) if is_plain else int(classads.number_of(text)), pattern)


def real(text: str, pattern: str = "%.16G") -> str:
    return formatted(float(classads.number_of(text)), pattern)


def string(text: str, pattern: str = "%s") -> str:
    if text.startswith('"'):
        text = evaluated(text)
    return formatted(text, pattern)


def evaluated(text: str) -> str:
    return classads.text_of(classads.evaluate(classads.parse(text), {}))


def substring(text: str, start: str, length: str | None = None) -> str:
    """A negative start counts from the end, and a negative length leaves that many characters off."""
    rest = text[int(classads.number_of(start)) :]
    return rest if length is None else rest[: int(classads.number_of(length))]


def choice(index: str, *items: str) -> str:
    choices = _choices(items)
    if not 0 <= (position := int(classads.number_of(index))) < len(choices):
        raise HarvesterError(f"$CHOICE has {len(choices)} items, and none with the index {position}; add one")
    return choices[position]


def random_choice(dice: Random, *items: str) -> str:
    return dice.choice(_choices(items))


def _choices(items: tuple[str, ...]) -> list[str]:
    return [each.strip() for each in ",".join(items).split(",")]


def random_integer(dice: Random, least: str, most: str, step: str = "1") -> str:
    first, last, stride = (int(classads.number_of(each)) for each in (least, most, step))
    if first > last or stride < 1:
        raise HarvesterError("$RANDOM_INTEGER has no number to choose; write it like $RANDOM_INTEGER(1,100)")
    return str(dice.randrange(first, last + 1, stride))


def file_name_parts(options: str, path: str, folder: str) -> str:
    """Returns the parts of a path that the letters after `$F` ask for."""
    if len(path) > 1 and path[0] == path[-1] and path[0] in "\"'":
        path = path[1:-1]
    if "u" in options:
        path = path.replace("\\", "/")
    if "f" in options:
        path = posixpath.join(folder, path)
    name = path.rpartition("/")[2]
    parents = path.removesuffix(name)
    stem, extension = posixpath.splitext(name)
    if levels := options.count("d"):
        parents = "/".join(parents.split("/")[-levels - 1 :])
    elif "p" not in options:
        parents = ""
    if "x" in options and ("n" in options or parents):
        path = parents + name
    elif "x" in options:
        path = extension[1:] if "b" in options else extension
    elif "n" in options:
        path = parents + stem
    elif levels or "p" in options:
        path = parents.removesuffix("/") if "b" in options else parents
    if "w" in options:
        path = path.replace("/", "\\")
    quote = ("'" if "a" in options else '"') if "q" in options else ""
    return f"{quote}{path}{quote}"
