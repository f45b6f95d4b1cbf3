"""Gives a command a flag for each option of a job."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import click

from harvester.cli.options import Parsed, Suggest
from harvester.jobs.options import OPTIONS
from harvester.jobs.request import InvalidRequest, JobRequest

_SUGGESTIONS = {
    "on": Suggest.MACHINES,
    "after": Suggest.JOBS,
    **dict.fromkeys(("input", "python", "image"), Suggest.FILES),
}

_Command = TypeVar("_Command", bound=Callable[..., Any])


def job_options(command: _Command) -> _Command:
    for option in reversed(OPTIONS):
        command = click.option(
            f"--{option.name}",
            option.field,
            type=Parsed(option.name, option.parse, _SUGGESTIONS.get(option.name)) if option.parse else None,
            is_flag=option.parse is None,
            multiple=option.repeats,
            metavar=option.metavar,
            help=option.help,
        )(command)
    return command


def request_from(flags: Mapping[str, Any]) -> JobRequest:
    try:
        return JobRequest(**{field: value for field, value in flags.items() if value is not None})
    except InvalidRequest as error:
        raise click.UsageError(str(error)) from None
