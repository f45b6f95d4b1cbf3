"""Makes other people's text safe to show, and reads the text that users type."""

from collections.abc import Iterable, Sequence

from harvester.errors import HarvesterError

NAME_LENGTH_MAX = 64
_NAMES_LISTED = 5


def printable(text: str) -> str:
    """Spells out every character that could steer a terminal or fake a line."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def clip(text: str, length: int) -> str:
    """Shortens a text to at most `length` characters, all of which can be encoded."""
    text = text.encode(errors="backslashreplace").decode()
    return text if len(text) <= length else text[: length - 3] + "..."


def decode_typed(data: bytes, cure: str = "save it again as UTF-8") -> str:
    """Decodes a file that a user has typed. If it is not UTF-8 text, the error names the line."""
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = len(error.object[: error.start + 1].splitlines())
        raise HarvesterError(f"line {line} is not UTF-8 text; {cure}") from None
    if "\0" in text:
        line = len(data[: data.index(b"\0") + 1].splitlines())
        raise HarvesterError(
            f"line {line} is not UTF-8 text: it holds a NUL, as a workbook or UTF-16 does; {cure}"
        )
    return text


def split_lines(text: str) -> list[str]:
    """Splits at Unix, Windows and old Mac line ends, and not at the others that `str.splitlines` knows."""
    return text.replace("\r\n", "\n").replace("\r", "\n").split("\n")


def some_of(names: Sequence[str], most: int = _NAMES_LISTED) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def check_name(name: str) -> str:
    """Checks a member's or a machine's name, which people must be able to type back."""
    if not (0 < len(name) <= NAME_LENGTH_MAX and name.isprintable() and name == name.strip() != "*"):
        raise HarvesterError(
            f"{clip(name, 80)!r} cannot be a name; use 1 to {NAME_LENGTH_MAX} printable characters"
        )
    return name


def suggestion(word: str, known: Iterable[str]) -> str:
    """Returns the end of a message about an unknown word: the nearest known one, or else all of them."""
    from difflib import get_close_matches

    choices = sorted(known)
    close = get_close_matches(word, choices, n=1)
    return f"did you mean {close[0]}?" if close else f"choose from {', '.join(choices)}"


def check_text(word: str) -> str:
    try:
        word.encode()
    except UnicodeEncodeError:
        raise HarvesterError(f"{word!r} is not UTF-8 text") from None
    return word
