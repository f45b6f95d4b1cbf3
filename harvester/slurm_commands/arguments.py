"""Reads the flags of the commands that list and steer jobs, by the rules of GNU's getopt as Slurm does."""

import getopt
from collections.abc import Sequence
from typing import NamedTuple

from harvester.errors import HarvesterError
from harvester.formatting.text import printable
from harvester.host.terminal import STDERR, write

VERSION = "slurm 22.05.8"
"""Tools choose their flags by this, so it names the release of Slurm whose output the commands follow."""


class Flag(NamedTuple):
    name: str
    letter: str = ""
    value: str = ""
    """The help calls the flag's value this. It is empty if the flag takes none."""
    help: str = ""
    aliases: tuple[str, ...] = ()


class Answered(Exception):
    """The command has nothing more to do than to print this text, as after `--help`."""


class UnknownJob(Exception):
    """The one job that was asked for does not exist. Tools look for Slurm's exact words for this."""


class Arguments:
    """The flags and the other words of one command line. An unknown flag is an error."""

    def __init__(self, usage: str, flags: Sequence[Flag], words: Sequence[str]) -> None:
        flags = (*flags, Flag("version", "V"), Flag("help", aliases=("usage",)))
        letters = "".join(flag.letter + (":" if flag.value else "") for flag in flags if flag.letter)
        spellings = {name: flag for flag in flags for name in (flag.name, *flag.aliases)}
        names = [name + ("=" if flag.value else "") for name, flag in spellings.items()]
        spellings |= {flag.letter: flag for flag in flags}
        try:
            found, self.words = getopt.gnu_getopt(list(words), letters, names)
        except getopt.GetoptError as error:
            command = usage.split()[0]
            raise HarvesterError(f"{error}; `{command} --help` lists the options that work here") from None
        self._given = [(spellings[spelling.lstrip("-")].name, value) for spelling, value in found]
        if self.has("version"):
            raise Answered(VERSION)
        if self.has("help"):
            raise Answered(help_text(usage, flags))

    def has(self, name: str) -> bool:
        return any(given == name for given, _ in self._given)

    def values(self, name: str) -> list[str]:
        return [value for given, value in self._given if given == name]

    def value(self, name: str) -> str | None:
        """Returns the value that was given last."""
        return next(reversed(self.values(name)), None)

    def items(self, name: str) -> list[str]:
        """Returns the items of a flag that takes a list with commas."""
        items = [item for value in self.values(name) for item in value.split(",") if item]
        if self.has(name) and not items:  # An unset shell variable must not turn a filter off.
            raise HarvesterError(f"--{name} was given an empty list; name something, or leave it out")
        return items

    def refuse_words(self) -> None:
        if self.words:
            raise HarvesterError(f"Unrecognized option: {self.words[0]}")


def complain(command: str, problem: str) -> None:
    write(STDERR, f"{command}: error: {printable(problem)}\n".encode())


def help_text(usage: str, flags: Sequence[Flag]) -> str:
    lines = [f"Usage: {usage}"]
    for flag in flags:
        short = f"-{flag.letter}," if flag.letter else ""
        long = f"--{flag.name}={flag.value}" if flag.value else f"--{flag.name}"
        lines.append(f"  {short:3} {long:24} {flag.help}".rstrip())
    return "\n".join(lines)
