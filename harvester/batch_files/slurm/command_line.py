"""Reads options as Slurm's commands do, by the rules of GNU's `getopt_long`.

The standard library's `getopt` cannot, since before Python 3.14 it knows no optional values.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from harvester.batch_files.plan import Line, Refused
from harvester.batch_files.slurm.options import SBATCH_OPTIONS, Option, Takes
from harvester.formatting.text import clip, printable

COMMAND_LINE = Line("the command line")
_SHOWN_MAX = 60


class Setting(NamedTuple):
    """One use of an option."""

    option: Option
    value: str
    """This is empty if none was given."""
    line: Line

    def __str__(self) -> str:
        """Leaves out the value of `--export`, which may hold secrets."""
        name = self.option.name
        return f"--{name}={shown(self.value)}" if self.value and name != "export" else f"--{name}"


def shown(text: str) -> str:
    """Returns a user's text in a form that fits into a message."""
    return clip(printable(text[: 2 * _SHOWN_MAX]), _SHOWN_MAX)


def parse_options(
    words: Sequence[str], line: Line = COMMAND_LINE, options: Sequence[Option] = SBATCH_OPTIONS
) -> tuple[list[Setting], list[str]]:
    """Returns the settings in their order, and the words from the first that is not an option."""
    settings: list[Setting] = []
    rest = deque(words)
    while rest and rest[0].startswith("-") and rest[0] != "-":
        word = rest.popleft()
        if word == "--":
            break
        if word.startswith("--"):
            settings.append(_long_option(word, rest, line, options))
        else:
            settings += _short_options(word, rest, line, options)
    return settings, list(rest)


def _long_option(word: str, rest: deque[str], line: Line, options: Sequence[Option]) -> Setting:
    name, has_value, value = word[2:].partition("=")
    option = _option_named(name, line, options)
    if has_value and option.takes is Takes.NOTHING:
        raise Refused(line, f"--{option.name} takes no value; leave out what follows its name")
    if not has_value and option.takes is Takes.VALUE:
        value = _next_value(option, rest, line)
    return Setting(option, value, line)


def _option_named(name: str, line: Line, options: Sequence[Option]) -> Option:
    """Finds an option by its name, or by any start of that which no other option shares."""
    spellings = {spelling: option for option in options for spelling in (option.name, *option.aliases)}
    if name in spellings:
        return spellings[name]
    matches = list(
        dict.fromkeys(option for each, option in spellings.items() if name and each.startswith(name))
    )
    if len(matches) == 1:
        return matches[0]
    if matches:
        choices = " or ".join(f"--{option.name}" for option in matches)
        raise Refused(line, f"--{name} is ambiguous; write {choices}")
    from difflib import get_close_matches

    close = get_close_matches(shown(name), spellings, n=1, cutoff=0.75)
    cure = f"did you mean --{close[0]}?" if close else "if it is your site's own, leave it out"
    raise Refused(line, f"Slurm has no option --{shown(name)}; {cure}")


def _short_options(word: str, rest: deque[str], line: Line, options: Sequence[Option]) -> Iterator[Setting]:
    for end, letter in enumerate(word[1:], 2):
        option = next((each for each in options if each.letter == letter), None)
        if option is None:
            raise Refused(line, f"Slurm has no option -{shown(letter)}; correct it, or leave it out")
        if option.takes is Takes.NOTHING:
            yield Setting(option, "", line)
            continue
        is_separate = option.takes is Takes.VALUE and end == len(word)
        yield Setting(option, _next_value(option, rest, line) if is_separate else word[end:], line)
        return


def _next_value(option: Option, rest: deque[str], line: Line) -> str:
    if not rest:
        raise Refused(line, f"--{option.name} needs a value; write it after the option")
    return rest.popleft()
