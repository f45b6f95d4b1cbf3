"""Defines the flags and types of value that several commands share."""

from collections.abc import Callable, Collection
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, TypeVar

import click

from harvester.errors import HarvesterError
from harvester.formatting.text import check_name, check_text
from harvester.formatting.units import parse_duration, parse_size
from harvester.model import NODES_MAX

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

_Command = TypeVar("_Command", bound=Callable[..., Any])


class Suggest(Enum):
    """Says what a shell offers for a value when Tab is pressed."""

    JOBS = auto()
    MACHINES = auto()
    FILES = auto()


class Parsed(click.ParamType[Any]):
    """A value that one of our own parsers reads."""

    def __init__(self, name: str, parse: Callable[[str], object], suggests: Suggest | None = None) -> None:
        self.name = name
        self._parse = parse
        self._suggests = suggests

    def shell_complete(
        self, ctx: click.Context, param: click.Parameter, incomplete: str
    ) -> list["CompletionItem"]:
        from harvester.cli import completion

        if self._suggests:
            return completion.suggestions(self._suggests, incomplete)
        choices = param.metavar.split("|") if param.metavar and "|" in param.metavar else ()
        return click.Choice(choices).shell_complete(ctx, param, incomplete)

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value)
        except HarvesterError as error:
            self.fail(str(error), param, ctx)


DURATION = Parsed("duration", parse_duration)
SIZE = Parsed("size", parse_size)
NAME = Parsed("name", check_name)
TEXT = Parsed("text", check_text)
JOB = Parsed("id", check_name, Suggest.JOBS)
MACHINE = Parsed("name", check_name, Suggest.MACHINES)
ARGUMENT = Parsed("text", check_text, Suggest.FILES)

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
job_argument = click.argument("job", type=JOB, metavar="ID")


def task_options(command: _Command) -> _Command:
    """Gives a command the flags that choose one task of a job."""
    task = click.option(
        "--task", type=click.IntRange(0, 1 << 60), metavar="N", help="Only this task of an array."
    )
    rank = click.option(
        "--rank",
        "--copy",
        type=click.IntRange(0, NODES_MAX),
        metavar="N",
        help="Only this rank of a parallel job, or this copy of a service.",
    )
    return rank(task(command))


def daemon_options(*daemons: str, without: Collection[str] = ()) -> Callable[[_Command], _Command]:
    """Gives a command a flag for each setting.

    One that is not given is None, so `config.toml` can fill it.
    """
    from harvester.config.settings import SETTINGS

    def decorate(command: _Command) -> _Command:
        every = (setting for daemon in reversed(daemons) for setting in reversed(SETTINGS[daemon]))
        for setting in {each.name: each for each in every if each.name not in without}.values():
            is_switch = setting.metavar is None
            shown_default = f" Default: {setting.default}." if setting.default and not is_switch else ""
            command = click.option(
                f"--{setting.name}",
                is_flag=is_switch,
                default=None,
                multiple=setting.metavar == "LIST",
                metavar=setting.metavar,
                help=setting.help + shown_default,
            )(command)
        return command

    return decorate
